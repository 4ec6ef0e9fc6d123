"""Epilogues, pairs, split-K, skinny tiles and the other dtypes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.plans.dispatch import forget_all_forms
from tests.gpu.test_gemm import assert_passes, exact_product
from tests.gpu.test_quantize import few_examples
from tests.support.fused_calls import KINDS, fused_calls, random_config
from tests.support.processes import run_script

SKINNY_TILES = [pytest.param(tile, marks=pytest.mark.hopper) for tile in ((64, 16), (128, 32))]
SPLIT = nk.GemmConfig(split_k=8)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_any_shapes_views_and_configs(device, kind):
    # Most examples need a new kernel, and one with several results takes thrice as long to build.
    @settings(few_examples, max_examples=12 if kind.spec._returns_tuple else 30)
    @given(data=st.data())
    def run(data):
        call, rng = data.draw(fused_calls(kind, largest=400))
        spec = next(kind.spec._implied(call.tensors, call.options))
        call.run(device, random_config(rng, spec, device.target))
        call.assert_done()

    run()


@pytest.mark.parametrize("rows", [20, 2200])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_over_several_waves(kind, rows):
    count = {"groups": 5} if kind.spec._has_groups else {"batch": 1}
    spec = replace(kind.spec, m=rows, n=2312 if rows > 20 else 18_000, k=400, **count)
    assert_passes(spec, alpha=0.5, beta=0 if kind.spec._has_groups else 2)


@pytest.mark.parametrize("split_k", [2, 5, 40])
@pytest.mark.parametrize("tile", [*SKINNY_TILES, (64, 64), (128, 256)], ids=str)
def test_whole_waves_and_then_a_split_one(tile, split_k):
    spec = nk.GemmSpec(700, 7000, 2600, epilogue="gelu(acc + bias)", inputs={"bias": "bf16[n]"})
    assert_passes(spec, nk.GemmConfig(tile=(*tile, 64), split_k=split_k), alpha=1 / 16, beta=1)


@pytest.mark.parametrize(
    "fields",
    [{"dtype": "fp32"}, {"dtype": "fp32", "precision": "tf32"}, {"dtype": "fp64"}],
    ids=str,
)
def test_a_long_sum(fields):
    assert_passes(nk.GemmSpec(130, 200, 16_384, **fields))


def test_fp32_keeps_every_bit_and_tf32_rounds_to_nearest():
    a, eye = np.full((64, 64), 1 + 2**-11 + 2**-23, "float32"), np.eye(64, dtype="float32")
    assert (nk.gemm(a, eye) == a).all()
    assert (nk.gemm(a, eye, precision="tf32") == 1 + 2**-10).all()


def test_int8_sums_are_exact_past_the_reach_of_fp32():
    a = np.full((64, 100_001), 127, "int8")
    assert (nk.gemm(a, a.T) == 127 * 127 * 100_001).all()


@pytest.mark.parametrize("kind", ["bf16", "blockwise", "mx", "tf32", "fp32"])
def test_batch_invariance(torch, kind):
    dtype = torch.float32 if kind.endswith("32") else torch.bfloat16
    x, w = (torch.randn(rows, 4096, device="cuda", dtype=dtype) for rows in (3000, 1024))
    if kind in ("blockwise", "mx"):
        w = nk.quantize(w, block=(128, 128) if kind == "blockwise" else (1, 32))
    options = {"epilogue": "silu(acc * 0.1 + bias)", "inputs": {"bias": x[0, :1024]}}
    options |= {"precision": "tf32" if kind == "tf32" else "accurate", "out_dtype": "fp32"}

    def last_row(m):
        rows = nk.quantize(x[-m:], block=(1, 128)) if kind == "blockwise" else x[-m:]
        return nk.gemm(rows, w.mT, batch_invariant=True, **options)[-1]

    alone = last_row(1)
    assert alone.std() > 1
    assert all(torch.equal(last_row(m), alone) for m in (7, 17, 33, 100, 500, 1200, 3000))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_rows_reduction_is_batch_invariant(torch, is_grouped):
    x, w = (torch.randn(rows, 512, device="cuda").bfloat16() for rows in (3000, 1000))

    def last_row(m):
        ends = [torch.tensor([m], device="cuda").int()] * is_grouped
        function, weights = (nk.grouped_gemm, w.T[None]) if is_grouped else (nk.gemm, w.T)
        return function(x[-m:], weights, *ends, epilogue="sum_n(acc * acc)", batch_invariant=True)[
            -1
        ]

    assert len({last_row(m).item() for m in (1, 17, 100, 1200, 3000)}) == 1


@pytest.mark.parametrize("family", [pytest.param("hopper", marks=pytest.mark.hopper), "portable"])
def test_a_nan_reaches_only_its_own_group_and_lines(torch, integers, family):
    a, b, config = integers(300, 72), integers(300, 136), nk.GemmConfig(family=family)
    ends = torch.tensor([70, 70, 71, 290], device="cuda").int()
    a[70, 3] = b[290:] = torch.nan
    epilogue = "acc, max_n(acc), sum_m(acc)"
    d, tops, sums = nk.grouped_gemm(a.T, b, ends, epilogue=epilogue, config=config)
    assert d.isnan().any(-1).nonzero().tolist() == tops.isnan().nonzero().tolist() == [[2, 3]]
    assert sums.isnan().all(-1).tolist() == [False, False, True, False]
    assert torch.equal(d[3], exact_product(a[71:290].T, b[71:290]))
    assert not d[1].any()


def test_a_reduction_of_nothing(torch, integers):
    sums, tops = nk.gemm(integers(0, 64), integers(64, 8), epilogue="sum_m(acc), max_m(acc)")
    assert (sums.tolist(), tops.tolist()) == ([0] * 8, [-torch.inf] * 8)


@pytest.mark.parametrize("family", [pytest.param("hopper", marks=pytest.mark.hopper), "portable"])
@pytest.mark.parametrize(
    ("rows", "split_k", "layout_d"),
    [(1100, 1, "row"), (1100, 1, "col"), (150, 3, "row"), (150, 3, "col")],
)
def test_several_results_on_each_family(family, rows, split_k, layout_d):
    epilogue = "(t := gelu(acc + r)), acc, sum_m(t), sum_n(t * t), max_m(acc), max_n(t)"
    spec = nk.GemmSpec(
        rows, 1000, 700, epilogue=epilogue, inputs={"r": "bf16[m,n]"}, layout_d=layout_d
    )
    assert_passes(spec, nk.GemmConfig(family=family, split_k=split_k), alpha=1 / 16, beta=1)


@pytest.mark.hopper
@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize(("stages", "k"), [(None, 700), (3, 40), (2, 130)])
def test_tiles_in_ping_pong_order(stages, k, beta):
    """With three stages or fewer, c and the inputs no longer fit in the pipeline."""
    epilogue, inputs = "(t := acc * r), t + keep, sum_m(t)", {"r": "bf16[m,n]", "keep": "bool[m,n]"}
    spec = nk.GemmSpec(2900, 3000, k, epilogue=epilogue, inputs=inputs)
    assert_passes(spec, nk.GemmConfig(stages=stages, pingpong=True), beta=beta)


@pytest.mark.hopper
@pytest.mark.parametrize(("layout_b", "layout_d"), [("col", "row"), ("row", "col")])
@pytest.mark.parametrize("beta", [0, 1])
def test_wide_tiles_in_ping_pong_order(layout_b, layout_d, beta):
    fused = {"epilogue": "gelu(acc + b)", "inputs": {"b": "bf16[n]"}}
    spec = nk.GemmSpec(2900, 4008, 700, layout_b=layout_b, layout_d=layout_d, **fused)
    assert_passes(spec, nk.GemmConfig(tile=(128, 192, 64), pingpong=True), beta=beta)


def test_split_k_gives_the_same_bits_every_time(torch):
    a = torch.randn(256, 65_536, device="cuda", dtype=torch.bfloat16)
    first = nk.gemm(a, a.T, out_dtype="fp32")
    assert all(torch.equal(nk.gemm(a, a.T, out_dtype="fp32"), first) for _ in range(100))


def test_a_captured_split_keeps_its_module_and_its_partial_results(torch, integers):
    a, out, graph = integers(128, 2048), integers(128, 128), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        nk.gemm(a, a.T, out=out, config=SPLIT)
    larger = integers(1024, 4096)
    for _ in range(3):
        forget_all_forms()
        torch.cuda.empty_cache()
        a.copy_(integers(128, 2048))
        other = nk.gemm(larger, larger.T, config=SPLIT)
        graph.replay()
        assert torch.equal(out, exact_product(a, a.T))
        assert torch.equal(other, exact_product(larger, larger.T))


def test_splits_on_two_streams_share_no_scratch(torch, integers):
    operands, streams = [integers(128, 8192) for _ in range(2)], [torch.cuda.Stream() for _ in "ab"]
    torch.cuda.synchronize()
    results = [[], []]
    for turn in range(202):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(10**8)  # so that both queues fill, and then run together
            a = operands[turn % 2]
            results[turn % 2].append(nk.gemm(a, a.T, config=SPLIT))
    torch.cuda.synchronize()
    for a, own in zip(operands, results, strict=True):
        assert (torch.stack(own) == exact_product(a, a.T)).all()


def test_a_chain_of_narrow_and_split_calls_waits_for_each_result(torch, integers):
    start, roll = integers(8, 2048), torch.eye(2048, device="cuda").half().roll(1, 1)
    graph, x = torch.cuda.CUDAGraph(), start
    with torch.cuda.graph(graph):
        for turn in range(300):
            x = nk.gemm(x, roll, config=SPLIT if turn % 3 else None)
    graph.replay()
    assert torch.equal(x, start.roll(300, 1))


def test_a_recorded_run_repeats_at_other_sizes_with_compiling_off(empty_cache, tmp_path):
    script = """
        import numpy as np, nvrtc_kernels as nk
        x, w = np.ones((ROWS, 4096), "float16"), np.ones((2, 72, 4096), "float16").mT
        fused = {"epilogue": "acc0 - acc1 * s + b", "inputs": {"s": 0.5, "b": x[0, :144:2]}}
        ends = np.int32([4, ROWS])
        d = nk.gemm(x, tuple(w), **fused), nk.grouped_gemm(x, (w, w), ends, **fused)
        print(np.unique(d).tolist())
    """
    manifest = tmp_path / "kernels.toml"
    first, later = (script.replace("ROWS", rows) for rows in ("9", "700"))
    run_script(first, NVRTC_KERNELS_RECORD=str(manifest), NVRTC_KERNELS_CACHE=str(tmp_path))
    nk.precompile(manifest)
    assert run_script(later, NVRTC_KERNELS_NO_COMPILE="1") == "[2048.0]"


def test_a_graph_takes_new_inputs(torch, integers, make_graph):
    a, b, out = integers(200, 512), integers(512, 72), integers(200, 72)
    declared = {"bias": "fp16[n]", "s": "float"}
    spec = nk.GemmSpec(dtype="fp16", layout_b="row", epilogue="acc * s + bias", inputs=declared)
    inputs = [{"bias": integers(72), "s": s} for s in (1.0, -0.5)]
    first, second = (nk.Plan(spec, SPLIT).bind(a, b, inputs=each, out=out) for each in inputs)
    graph = make_graph(first)
    graph.update(second)
    graph.launch()
    assert torch.equal(out, exact_product(a, b) * -0.5 + inputs[1]["bias"])


@pytest.mark.hopper
def test_interleaved_weights_need_no_scratch_memory_and_others_are_copied(torch):
    x, w, other = torch.randint(-2, 3, (3, 256, 256), device="cuda").bfloat16()
    spec = nk.GemmSpec(epilogue="acc0 - 2 * acc1", layout_b="interleaved", batch_invariant=True)
    plan = nk.Plan(replace(spec, out_dtype="fp32"))
    for up, is_copied in ((w[:, 1::2], False), (other[:, 1::2], True), (w[:, 1::2], False)):
        pair, expected = (w[:, ::2], up), x.float() @ (w[:, ::2] - 2 * up).float()
        assert bool(plan.bind(x, pair).workspace_bytes) == is_copied
        assert torch.equal(plan(x, pair), expected)
        assert torch.equal(nk.gemm(x, pair, epilogue=spec.epilogue, out_dtype="fp32"), expected)
