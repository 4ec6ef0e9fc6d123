import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.ops.quantize.reference import quantize_on_host, values_of
from tests.gpu.test_gemm import assert_passes
from tests.support.scaled_calls import QUANTIZE_KINDS, dequantize_calls, quantize_calls

few_examples = settings(max_examples=20, phases=[Phase.generate])


def assert_same_bytes(got, expected):
    np.testing.assert_array_equal(got.data.view(np.uint8), expected.data.view(np.uint8))
    np.testing.assert_array_equal(got.scale.astype(np.float64), expected.scale.astype(np.float64))


@pytest.mark.parametrize("kind", QUANTIZE_KINDS, ids=str)
@few_examples
@given(data=st.data())
def test_quantize_on_any_views(device, kind, data):
    spec = nk.QuantizeSpec(**kind)
    data.draw(quantize_calls(spec, largest=400)).run(nk.Plan(spec), device)


@pytest.mark.parametrize("out_dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
@few_examples
@given(data=st.data())
def test_dequantize_on_any_views(device, dtype, out_dtype, data):
    spec = nk.DequantizeSpec(dtype=dtype, out_dtype=out_dtype)
    data.draw(dequantize_calls(spec, largest=400)).run(nk.dequantize, device)


@pytest.mark.parametrize("spec", [nk.QuantizeSpec(per="row"), nk.DequantizeSpec()], ids=repr)
def test_check(spec):
    assert_passes(spec)


@pytest.mark.parametrize(
    ("dtype", "block", "scale_dtype"),
    [("e4m3", (1, 32), "e8m0"), ("e5m2", (32, 1), "e8m0"), ("e4m3", (1, 128), "fp32")],
)
def test_every_bf16_value_as_a_blocks_largest(dtype, block, scale_dtype):
    """Zeros, subnormals, infinities and NaN among them."""
    every = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.outer(every, [1, -0.77, 0.3, 1e-3, -1e-5, 0, 0.51, 0.9]).astype(ml_dtypes.bfloat16)
    x = x if block[0] == 1 else x.T
    expected = quantize_on_host(x, parse_dtype(dtype).numpy, parse_dtype(scale_dtype).numpy, block)
    assert_same_bytes(nk.quantize(x, dtype, block=block), expected)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
@pytest.mark.parametrize("columns", [8, 1024, 3000, 8192, 20_000])
def test_rows_of_any_length_round_as_a_true_division_does(dtype, columns):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 2_000_000 // columns, columns)) * 2.0 ** rng.uniform(
        -70, 70, (1, 2_000_000 // columns, 1)
    )
    x = x.astype(np.float32 if columns % 3 else ml_dtypes.bfloat16)
    expected = quantize_on_host(x, parse_dtype(dtype).numpy, np.dtype(np.float32), per="row")
    assert_same_bytes(nk.quantize(x, dtype, per="row"), expected)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_every_code_under_every_scale(dtype):
    codes = np.arange(256, dtype=np.uint8)
    scaled = nk.Scaled(np.tile(codes, (256, 1)).view(parse_dtype(dtype).numpy), codes[:, None])
    exact, largest = values_of(scaled), np.finfo(np.float32).max
    expected = np.where(np.isinf(exact), exact, exact.clip(-largest, largest)).astype(np.float32)
    np.testing.assert_array_equal(nk.dequantize(scaled, "fp32"), expected)


def test_pytorch_tensors_come_back_as_pytorchs(torch):
    x = torch.randn(300, 200, device="cuda", dtype=torch.bfloat16)
    per_row, mx = nk.quantize(x, per="row"), nk.quantize(x.T, block=(32, 1), layout="128x4")
    assert (per_row.data.dtype, per_row.scale.shape) == (torch.float8_e4m3fn, (300, 1))
    assert (mx.scale.dtype, mx.data.stride()) == (torch.float8_e8m0fnu, (1, 200))
    assert torch.equal(per_row.data.float(), (x / per_row.scale).to(torch.float8_e4m3fn).float())
    assert torch.equal(nk.dequantize(per_row, "fp32"), per_row.data.float() * per_row.scale)
    torch.testing.assert_close(nk.dequantize(mx.mT), x, rtol=1 / 16, atol=1e-4)


def test_jax_arrays_come_back_as_jaxs(jax):
    x = jax.numpy.arange(-8, 8, dtype="bfloat16").reshape(2, 8)
    scaled = nk.quantize(x, block=(1, 32))
    assert isinstance(scaled.scale, jax.Array)
    assert (nk.dequantize(scaled.mT) == x.T).all()


def test_offsets_past_2_to_the_31(torch):
    x = torch.zeros(2**16 + 128, 2**15, device="cuda", dtype=torch.bfloat16)
    x[-1] = torch.arange(2**15, device="cuda") % 15
    assert torch.equal(nk.dequantize(nk.quantize(x, block=(1, 32), layout="128x4"))[-2:], x[-2:])
