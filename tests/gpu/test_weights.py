import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS
from nvrtc_kernels.ops.weights import reference, samples
from tests.gpu.test_gemm import assert_passes
from tests.support import weight_calls
from tests.support.weight_calls import SCHEMES, ids, scheme_of

few_examples = settings(max_examples=12, phases=[Phase.generate])
SPECS = nk.PackWeightsSpec, nk.UnpackWeightsSpec, nk.QuantizeWeightsSpec, nk.DequantizeWeightsSpec


def checkpoint(kind, shape=(24, 256)):
    scheme = scheme_of(kind)
    fields = samples.random_fields(np.random.default_rng(0), scheme, shape, 8)
    return reference.to_checkpoint(scheme.weights, fields), reference.values_of_fields(
        fields, scheme.weights
    )


@pytest.mark.parametrize("operator", ["pack", "unpack", "dequantize"])
@pytest.mark.parametrize("kind", SCHEMES, ids=ids)
@few_examples
@given(data=st.data())
def test_conversions_on_any_views(device, kind, operator, data):
    data.draw(getattr(weight_calls, f"{operator}_calls")(kind)).run(device)


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@few_examples
@given(data=st.data())
def test_quantising_on_any_views(device, name, data):
    data.draw(weight_calls.quantize_calls(name)).run(device)


@pytest.mark.parametrize("name", ["gptq", "nvfp4"])
@pytest.mark.parametrize("spec_type", SPECS)
def test_check(spec_type, name):
    assert_passes(spec_type(weights=name))


@pytest.mark.parametrize("kind", SCHEMES, ids=ids)
def test_a_checkpoint_comes_back_bit_for_bit(kind):
    given, values = checkpoint(kind)
    given["scale"].view(np.uint8)[0] = 0xFF  # NaN, with a payload
    weights = nk.pack_weights(kind["weights"], **given)
    assert (weights.shape, weights.mT.shape) == (values.shape, values.mT.shape)
    back = weights.unpack()
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in back.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in given.items()
    }


def test_an_order_that_changes_nothing_costs_nothing_and_comes_back():
    given, _ = checkpoint({"weights": "gptq"})
    weights = nk.pack_weights("gptq", **given, order=np.arange(256) // 128)
    assert not weights._packing.scheme.ordered
    np.testing.assert_array_equal(weights.unpack()["order"], np.arange(256) // 128, strict=True)


def test_a_global_scale_may_be_a_number():
    given, values = checkpoint({"weights": "nvfp4"})
    weights = nk.pack_weights("nvfp4", **given | {"global_scale": float(given["global_scale"])})
    np.testing.assert_array_equal(nk.dequantize(weights, "fp32"), values.astype(np.float32))
    assert weights.unpack()["global_scale"] == given["global_scale"]


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_quantising_keeps_zeros_and_nans_and_stays_finite(name):
    w = np.zeros((3, 8, 128), np.float16)
    w[1], w[2, 5, 7] = np.resize([65_504, -65_504, 1], 128), np.nan
    back = nk.dequantize(nk.quantize_weights(w, name), "fp16")
    assert not back[0].any()
    np.testing.assert_allclose(back[1].astype(np.float32), w[1], atol=65_504 / 7)
    assert np.isnan(back[2, 5, 7])


@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_every_array_library(library, request):
    module = request.getfixturevalue(library)
    to_device = {
        "torch": lambda x: module.from_numpy(x).cuda(),
        "cupy": lambda x: module.asarray(x),
        "jax": lambda x: module.numpy.asarray(x),
    }[library]
    given, values = checkpoint(SCHEMES[0])
    weights = nk.pack_weights("gptq", **{name: to_device(x) for name, x in given.items()})
    identity = to_device(np.eye(256, dtype=np.float16))
    got = nk.gemm(identity, weights.mT)
    assert type(got) is type(weights.unpack()["data"]) is type(identity)
    assert got.tolist() == values.T.astype(np.float16).tolist()


def test_only_the_packed_copy_stays_in_memory(torch):
    before = torch.cuda.memory_allocated()
    weights = nk.quantize_weights(torch.ones(4096, 4096, device="cuda").bfloat16(), "int4")
    assert torch.cuda.memory_allocated() - before < 0.52 * weights.shape[0] * weights.shape[1]


def test_rows_longer_than_shared_memory_take_their_order():
    given, values = checkpoint(SCHEMES[0], (8, 128 * 140))
    np.testing.assert_array_equal(nk.dequantize(nk.pack_weights("gptq", **given), "fp32"), values)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", [SCHEMES[i] for i in (1, 2, 3, 6, 8)], ids=ids)
def test_each_weight_is_rounded_once(kind, dtype):
    given, values = checkpoint(kind)
    overall = given.get("global_scale", np.float32(1))
    wide = parse_dtype(dtype).numpy
    got = nk.gemm(
        np.eye(256, dtype=wide), nk.pack_weights(kind["weights"], **given).mT, out_dtype="fp32"
    )
    np.testing.assert_array_equal(
        got, (values.T / overall).astype(wide).astype(np.float32) * overall
    )


@pytest.mark.parametrize("m", [16, 2048])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("overall", [2.0**-40, 2.0**40])
def test_nvfp4_neither_underflows_nor_overflows(dtype, overall, m):
    """Every code meets every finite scale, subnormal ones too."""
    scale = np.arange(256, dtype=np.uint8)[:, None].view(ml_dtypes.float8_e4m3fn)
    scale = np.where(np.isnan(scale), scale[1], scale)
    given = {
        "data": np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (256, 1)),
        "scale": scale,
    }
    values = reference.values_of_fields(reference.from_checkpoint("nvfp4", given), "nvfp4")
    x = np.resize(np.eye(16, dtype=parse_dtype(dtype).numpy), (m, 16))
    got = nk.gemm(x, nk.pack_weights("nvfp4", **given, global_scale=overall).mT, out_dtype="fp32")
    np.testing.assert_array_equal(got, np.resize(values.T * overall, got.shape))


@pytest.mark.parametrize("dequantize", ["ahead", "on_load"])
@pytest.mark.parametrize(("dtype", "least", "most"), [("bf16", 2, 252), ("fp16", 104, 140)])
def test_mxfp4_under_every_scale_that_the_dtype_can_hold(dtype, least, most, dequantize):
    scale = np.resize(np.array([255, *range(least, most + 1)], np.uint8), (256, 1))
    given = {
        "data": np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (256, 2)),
        "scale": scale,
    }
    values = reference.values_of_fields(reference.from_checkpoint("mxfp4", given), "mxfp4")
    x, config = np.eye(32, dtype=parse_dtype(dtype).numpy), nk.GemmConfig(dequantize=dequantize)
    got = nk.gemm(x, nk.pack_weights("mxfp4", **given).mT, out_dtype="fp32", config=config)
    np.testing.assert_array_equal(got, values.T)


@pytest.mark.parametrize("family", [None, "portable"])
def test_mxfp4_with_one_large_scale_among_small_ones(family):
    """Scales above 1 take a second step, which a warp skips unless it has one."""
    rng = np.random.default_rng(0)
    scale = rng.integers(100, 128, (64 * 16, 8), np.uint8)
    for i in range(64):
        scale[16 * i + i % 16, i // 8] = 128 + i
    given = {"data": rng.integers(0, 256, (len(scale), 128), np.uint8), "scale": scale}
    values = reference.values_of_fields(reference.from_checkpoint("mxfp4", given), "mxfp4")
    x, config = np.eye(256, dtype=ml_dtypes.bfloat16), nk.GemmConfig(family=family)
    got = nk.gemm(x, nk.pack_weights("mxfp4", **given).mT, out_dtype="fp32", config=config)
    np.testing.assert_array_equal(got, values.T)
