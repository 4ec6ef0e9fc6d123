"""GEMMs whose weights have 4 or 8 bits, under activations of 16."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from tests.gpu.test_gemm import assert_passes
from tests.support import weight_calls
from tests.support.processes import run_script
from tests.support.weight_calls import BYTE_KINDS, SCHEMES, ids

KINDS = SCHEMES + BYTE_KINDS
FAMILIES = pytest.mark.parametrize("family", [None, "portable"])
TILES = [(n, m, 128) for n in (64, 128, 192, 256) for m in (16, 32, 64, 128)]
TILES += [(192, 160, 128), (256, 160, 128)]
BIAS = {"epilogue": "gelu(acc + bias)", "inputs": {"bias": "bf16[n]"}}


@FAMILIES
@pytest.mark.parametrize("kind", KINDS, ids=ids)
@settings(max_examples=6, phases=[Phase.generate])
@given(data=st.data())
def test_any_shapes_and_views(device, kind, family, data):
    dtype = ("bf16", "fp16")[(KINDS.index(kind) + bool(family)) % 2]
    data.draw(weight_calls.gemm_calls(kind, dtype, 600)).run(device, nk.GemmConfig(family=family))


@FAMILIES
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_over_several_waves(device, tile, family):
    index = TILES.index(tile)
    if (family or not device.target.is_hopper) and (tile[0] % 128 or tile[1] > 64):
        pytest.skip("the portable family lacks it, or a small GPU has no room for it")
    config = nk.GemmConfig(family=family, tile=tile, dequantize="on_load")
    spec = nk.GemmSpec(5 * tile[1] + 3, 30 * tile[0] + 8, 1408, **KINDS[index % len(KINDS)])
    assert_passes(spec, config, alpha=0.5, beta=index % 2)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [x for x in TILES if x[1] >= 64 and x[0] > 64], ids=str)
def test_tma_stores_what_the_other_epilogue_would(torch, tile):
    """That one takes a result whose rows are misaligned. Each block has several tiles."""
    x, w = (torch.randn(rows, 256, device="cuda").bfloat16() for rows in (2011, 8200))
    weights, bias = nk.quantize_weights(w, "int4"), w[:, 0].clone()
    options = {"epilogue": "relu(acc + bias)", "inputs": {"bias": bias}, "alpha": 0.5}
    options["config"] = nk.GemmConfig(tile=tile, dequantize="on_load", split_k=1)
    y, misaligned = nk.gemm(x, weights.mT, **options), x.new_empty(2011, 8201)[:, :8200]
    assert torch.equal(nk.gemm(x, weights.mT, **options, out=misaligned), y)
    wanted = (x.float() @ nk.dequantize(weights).float().T / 2 + bias).relu()
    torch.testing.assert_close(y.float(), wanted, rtol=2**-7, atol=1e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [x for x in TILES if x[1] in (16, 128, 160)], ids=str)
def test_a_cluster_joins_the_halves_of_a_tile(tile):
    epilogue = {"epilogue": "acc, sum_n(acc), max_m(acc)"} if tile[0] == 192 else {}
    spec = nk.GemmSpec(tile[1] + 3, 3 * tile[0] + 8, 1408, weights="int4", **epilogue)
    assert_passes(
        spec, nk.GemmConfig(tile=tile, dequantize="on_load", cluster=(1, 1, 2)), alpha=0.5
    )


@FAMILIES
@pytest.mark.parametrize(
    "spec",
    [
        nk.GemmSpec(range(1, 40), 64, 2880, weights="awq", group_size=32, dtype="fp16"),
        nk.GemmSpec(3, 4096, 2880, weights="mxfp4", **BIAS),
        nk.GemmSpec(1700, 776, 1024, weights="int4", **BIAS),
        nk.GemmSpec(
            range(1, 200), 776, 1024, weights="gptq", ordered=True, epilogue="silu(acc0) * acc1"
        ),
        nk.GemmSpec(150, 776, 1024, weights="nvfp4", epilogue="acc, sum_n(acc * acc), max_m(acc)"),
        nk.GemmSpec(20, 9000, 512, weights="int4", epilogue="sum_m(acc0 * acc1), max_n(acc1)"),
        nk.GemmSpec(70, 1024, 776, weights="int4", layout_b="row", layout_a="col", layout_d="col"),
        nk.GemmSpec(
            70, 520, 1000, dtype_b="e4m3", scale_b="128x128", out_dtype="e4m3", scale_d="row"
        ),
        nk.GroupedGemmSpec(
            1000, 776, 640, groups=40, weights="mxfp4", epilogue="acc0 * relu(acc1)"
        ),
        nk.GroupedGemmSpec(
            3000, 4096, 256, groups=5, weights="mxfp4", epilogue="acc0 * relu(acc1)"
        ),
        nk.GroupedGemmSpec(300, 264, 512, groups=6, weights="gptq", ordered=True, **BIAS),
        nk.GroupedGemmSpec(300, 264, 500, groups=6, epilogue="acc, sum_m(acc)", **BYTE_KINDS[-1]),
    ],
    ids=lambda spec: spec._summary(),
)
def test_epilogues_and_groups(spec, family):
    assert_passes(spec, nk.GemmConfig(family=family))


def small_weights(torch, *shape):
    """Packed, and as they were: integers that int4 holds exactly."""
    scale = torch.ones(*shape[:-1], shape[-1] // 128, device="cuda", dtype=torch.float16)
    data = torch.randint(-(2**31), 2**31, (*shape[:-1], shape[-1] // 8), device="cuda").int()
    weights = nk.pack_weights("int4", data, scale)
    return weights, nk.dequantize(weights, "fp16")


def test_a_rows_bits_do_not_depend_on_the_batch(torch):
    x, w = (torch.randn(rows, 2048, device="cuda").bfloat16() for rows in (3000, 1024))
    weights = nk.quantize_weights(w.float(), "int4").mT
    whole = nk.gemm(x, weights, batch_invariant=True)
    for m in (1, 20, 100):
        assert torch.equal(nk.gemm(x[:m], weights, batch_invariant=True), whole[:m])


def test_a_graph_packs_and_multiplies_new_contents(torch, integers):
    """The GEMM starts early, while the kernel before it still writes its weights."""
    x, (first, _) = integers(5, 4096), small_weights(torch, 2048, 4096)
    given, graph = first.unpack(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weights = nk.pack_weights("int4", **given)
        y = nk.gemm(x, weights.mT, out_dtype="fp32")
    for _ in range(3):
        other, values = small_weights(torch, 2048, 4096)
        given["data"].copy_(other.unpack()["data"])
        x.copy_(integers(5, 4096))
        graph.replay()
        assert torch.equal(y, x.float() @ values.float().T)


def test_two_streams_at_once(torch, integers):
    (weights, values), xs = small_weights(torch, 1024, 8192), integers(2, 3, 8192)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    results = [
        nk.gemm(xs[i % 2], weights.mT, out_dtype="fp32", stream=streams[i % 2]) for i in range(40)
    ]
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results), (xs.float() @ values.float().T).repeat(20, 1, 1))


def test_a_batch_of_70000(torch, integers):
    (weights, values), x = small_weights(torch, 70_000, 8, 128), integers(70_000, 2, 128)
    assert torch.equal(nk.gemm(x, weights.mT, out_dtype="fp32"), x.float() @ values.float().mT)


def test_offsets_past_2_to_the_31(torch, integers):
    (last, values), x = small_weights(torch, 4096, 8192), integers(4, 8192)
    many = {name: each.expand(130, *each.shape) for name, each in last.unpack().items()}
    offsets = torch.zeros(130, device="cuda", dtype=torch.int32)
    offsets[-1] = len(x)
    got = nk.grouped_gemm(x, nk.pack_weights("int4", **many).mT, offsets, out_dtype="fp32")
    assert torch.equal(got, x.float() @ values.float().T)


def test_an_expert_with_no_tokens_is_not_read():
    x, w = np.ones((3, 128), np.float16), np.ones((3, 16, 128), np.float16)
    w[[0, 2]] = np.nan
    weights = nk.quantize_weights(w, "mxfp4").mT
    assert nk.grouped_gemm(x, weights, np.array([0, 2, 2], np.int32))[:, 0].tolist() == [
        128,
        128,
        0,
    ]


def test_a_precompiled_program_compiles_nothing(empty_cache):
    own = {"weights": "mxfp4"}
    nk.precompile([nk.QuantizeWeightsSpec(**own), nk.GemmSpec(range(1, 65), 64, 128, **own)])
    script = """
        import ml_dtypes, numpy as np, nvrtc_kernels as nk
        x = np.ones((64, 128), ml_dtypes.bfloat16)
        w = nk.quantize_weights(x, "mxfp4")
        print([float(nk.gemm(x[:m], w.mT)[-1, -1]) for m in (1, 64)])
    """
    assert run_script(script, NVRTC_KERNELS_NO_COMPILE="1").strip() == "[128.0, 128.0]"
