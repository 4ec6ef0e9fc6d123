import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from tests.gpu.test_gemm import TILES, assert_passes, candidate
from tests.gpu.test_quantize import few_examples
from tests.support.processes import run_script
from tests.support.scaled_calls import GEMM_KINDS, scaled_gemm_calls

E4M3 = ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize("kind", GEMM_KINDS, ids=str)
@few_examples
@given(data=st.data())
def test_any_shapes_and_views(device, kind, data):
    call = data.draw(scaled_gemm_calls(kind, largest=300))
    call.run(nk.gemm, device, precision=kind.get("precision", "accurate"))


@pytest.mark.parametrize("index", range(8))
@pytest.mark.parametrize("kind", GEMM_KINDS[1:6], ids=str)
def test_every_default_kernel_over_several_waves(kind, index):
    spec = nk.GemmSpec(2200, 2312, 656, **kind)
    assert_passes(spec, candidate(spec, index), alpha=0.5, beta=index % 2)


@pytest.mark.hopper
@pytest.mark.parametrize("index", range(len(TILES)))
def test_every_tile(index):
    kind = GEMM_KINDS[2 + index % 3]
    spec = nk.GemmSpec(1100, 1320, 400, batch=3, layout_d=("row", "col")[index % 2], **kind)
    cluster = ((1, 2), (2, 1), (2, 2), (1, 1))[index % 4]
    assert_passes(spec, nk.GemmConfig(tile=(*TILES[index], 128), cluster=cluster), beta=1)


@pytest.mark.parametrize("kind", [*GEMM_KINDS[1:4:2], *GEMM_KINDS[5:7]], ids=str)
def test_a_long_sum(kind):
    assert_passes(nk.GemmSpec(128, 192, 16_384, **{**kind, "out_dtype": "fp32"}))


def test_a_sum_of_65536_ones_is_exact():
    ones = np.ones((64, 65_536), E4M3)
    assert (nk.gemm(ones, ones.T, out_dtype="fp32") == 65_536).all()


@pytest.mark.parametrize("dequantize", ["ahead", "on_load"])
def test_a_nan_scale_shows_in_its_own_column_only(dequantize):
    x, w = np.ones((5, 70), ml_dtypes.bfloat16), np.ones((40, 70), E4M3)
    padded = np.full((40, 4), 0xFF, np.uint8)
    padded[:, :3], padded[7, 2] = 127, 0xFF
    weights = nk.Scaled(w, padded[:, :3], (1, 32))
    d = nk.gemm(x, weights.mT, config=nk.GemmConfig(dequantize=dequantize))
    expected = np.broadcast_to(np.where(np.arange(40) == 7, np.nan, 70), d.shape)
    np.testing.assert_array_equal(d.astype(np.float32), expected)


def test_quantising_and_multiplying_in_one_graph(torch):
    x, w = (torch.empty(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (300, 512))
    quantize_x = nk.Plan(nk.QuantizeSpec(per="row")).bind(x)
    quantize_w = nk.Plan(nk.QuantizeSpec(block=(128, 128))).bind(w)
    a, b = quantize_x(), quantize_w().mT
    plan = nk.Plan(nk.GemmSpec(dtype="e4m3", scale_a="row", scale_b="128x128", out_dtype="fp32"))
    graph = nk.Graph([quantize_x, quantize_w, plan.bind(a, b)])
    for spread in (100, 0.01):
        x.normal_(std=spread)
        w.normal_()
        d = graph.launch()[-1]
        expected = nk.dequantize(a, "fp32").double() @ nk.dequantize(b, "fp32").double()
        assert (d - expected).abs().max() < 2e-3 * expected.abs().max()
        assert (d - x.double() @ w.double().T).norm() < 0.05 * expected.norm()


def test_a_precompiled_program_compiles_nothing(empty_cache):
    nk.precompile(
        [
            nk.QuantizeSpec(per="row"),
            nk.GemmSpec(range(1, 65), 64, 128, dtype="e4m3", scale_a="row", scale_b="column"),
        ]
    )
    script = """
        import ml_dtypes, numpy as np, nvrtc_kernels as nk
        x = np.ones((64, 128), ml_dtypes.bfloat16)
        w = nk.quantize(x, per="row")
        print([float(nk.gemm(nk.quantize(x[:m], per="row"), w.mT)[-1, -1]) for m in (1, 64)])
    """
    assert run_script(script, NVRTC_KERNELS_NO_COMPILE="1").strip() == "[128.0, 128.0]"
