"""Every tile of the portable family. With --stand-in, the rest of the suite is on it too."""

from itertools import product

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.ops.attention.forward.families.portable import TILE_KEYS, TILE_QUERIES
from nvrtc_kernels.ops.gemm.families.portable.family import WARPS
from tests.gpu.test_gemm import LAYOUTS, assert_passes
from tests.support.gemm_calls import DTYPE_PAIRS

GEMM_KINDS = [
    {"dtype": "int8"},
    {"dtype": "fp32", "precision": "tf32"},
    {"dtype": "fp32", "layout_d": "col"},
    {"dtype": "fp64"},
    {"dtype": "e4m3", "dtype_b": "e5m2", "scale_a": "row", "scale_b": "column"},
    {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128", "epilogue": "acc0 - acc1"},
    {"layout_b": "row", "layout_d": "col", "epilogue": "acc0 - acc1"},
]


@pytest.mark.parametrize(("index", "tile"), list(enumerate(WARPS)), ids=str)
def test_every_gemm_tile(index, tile):
    dtype, out_dtype = DTYPE_PAIRS[index % len(DTYPE_PAIRS)]
    layouts = LAYOUTS[index % (4 if tile[0] >= 64 else 2)]
    spec = nk.GemmSpec(1100, 1321, 330, batch=3, dtype=dtype, out_dtype=out_dtype, **layouts)
    config = nk.GemmConfig(family="portable", tile=(*tile, 64), stages=2, split_k=1 + index % 3)
    assert_passes(spec, config, beta=index % 2)


@pytest.mark.parametrize("rows", [9, 700])
@pytest.mark.parametrize("kind", GEMM_KINDS, ids=str)
def test_every_kind_of_mma(kind, rows):
    assert_passes(nk.GemmSpec(rows, 2312, 1000, **kind), nk.GemmConfig(family="portable"))


@pytest.mark.parametrize(("index", "tile"), list(enumerate(product(TILE_QUERIES, TILE_KEYS))))
def test_every_attention_tile(index, tile):
    spec = nk.AttentionSpec(64, causal=True, batch=4, heads=20, seq_q=400, seq_kv=700)
    config = nk.AttentionConfig(family="portable", tile=tile, stages=2 + index % 4)
    assert_passes(spec, config, padded=True)


def test_the_driver_compiles_for_a_gpu_that_stands_in(device, pytestconfig):
    kernel = nk.build(nk.GemmSpec(64, 64, 64))[0]
    if stand_in := pytestconfig.getoption("--stand-in"):
        assert (device.target.name, kernel.cubin) == (stand_in, b"")
    assert kernel.name.startswith("nk_gemm_sm90" if device.target.is_hopper else "nk_gemm_sm80")
