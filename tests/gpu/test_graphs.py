import gc
import time
import weakref
from functools import partial
from itertools import product
from math import prod

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.ops.attention.reference import attention_reference
from nvrtc_kernels.runtime import driver, edges, retention
from nvrtc_kernels.runtime.driver import check, cu
from nvrtc_kernels.testbed.compare import compare
from tests.gpu.test_gemm import exact_product
from tests.gpu.test_launch import PLAN, SLOW
from tests.support.driver import OwnGraph, capture, updated
from tests.support.processes import run_script


def soon(condition):
    """The driver tells of a graph's end on a thread of its own."""
    for _ in range(200):
        gc.collect()
        retention.release_unused()
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_attention_in_a_graph_that_is_then_updated(torch, make_graph):
    plan = nk.Plan(nk.AttentionSpec(128, dtype="fp16", causal=True))
    graph, results = None, []
    for seed in range(2):
        torch.manual_seed(seed)
        q, k, v = torch.randn(3, 3, 4, 1024, 128, device="cuda", dtype=torch.float16)
        lengths = torch.full((3, 1, 1, 1), 20, dtype=torch.int32, device="cuda")
        arrays = {"q": q, "k": k, "v": v, "seq_len_q": lengths, "seq_len_kv": lengths}
        options = {"scale": 0.123, "return_stats": True}
        out = torch.full_like(q, np.nan), torch.full((3, 4, 1024), np.nan, device="cuda")
        launch = plan.bind(**arrays, **options, out=out)
        if graph:
            graph.update(launch)
        graph = graph or make_graph(launch)
        graph.launch()

        assert all(map(torch.equal, out, nk.attention(**arrays, **options, causal=True)))
        on_host = {name: array.cpu().numpy() for name, array in arrays.items()}
        references = attention_reference(np.dtype("float16"), causal=True, **on_host, **options)
        for name, result in zip(("out", "stats"), out, strict=True):
            assert compare(name, result.cpu().numpy(), references[name]).passed
        results.append(out)
    assert not any(map(torch.equal, *results))


def test_launches_run_in_order_and_read_their_operands_anew(torch, integers):
    x, roll = integers(1000, 1001), torch.eye(1001, device="cuda").half().roll(1, 1)
    buffers = [x, *integers(5, 1000, 1001)]
    graph = nk.Graph(PLAN.bind(buffers[i], roll, out=buffers[i + 1]) for i in range(5))
    for stream in (None, torch.cuda.Stream()):
        x.copy_(integers(1000, 1001))
        torch.cuda.synchronize()
        result = graph.launch(stream)[-1]
        torch.cuda.synchronize()
        assert torch.equal(result, x.roll(5, 1))


def test_a_memset_runs_on_every_replay(torch, make_graph):
    plan = nk.Plan(nk.AttentionSpec(64, causal=True))
    q, k, v, out = torch.randn(4, 8, 40, 400, 64, device="cuda", dtype=torch.bfloat16)
    graph = make_graph(plan.bind(q, k, v, out=out))
    for operands in ((q, k, v), (k, v, q), (v, q, k)):
        graph.update(plan.bind(*operands, out=out))
        for _ in range(2):
            out.fill_(np.nan)
            graph.launch()
            assert torch.equal(out, nk.attention(*operands, causal=True))


def test_an_update_may_change_scalars_extents_and_kernels(torch, integers, make_graph):
    graph = make_graph(PLAN.bind(*integers(2, 64, 64)))
    plan = nk.Plan(PLAN.spec, nk.GemmConfig(cluster=(1, 1))) if make_graph is OwnGraph else PLAN
    for side, alpha in ((64, 2), (4096, 1), (192, -1), (2048, 1)):
        a, b, out = integers(3, side, side)
        graph.update(plan.bind(a, b, alpha=alpha, out=out))
        graph.launch()
        assert torch.equal(out, alpha * exact_product(a, b))


@pytest.mark.hopper
def test_an_update_may_change_the_cluster(torch, integers, make_graph):
    """The largest tile has its cluster built in, and the other is given it at launch."""
    graph, size, small, large = None, 0, (64, 96, 64), (128, 256, 64)
    clusters = [(1, 2), (1, 1), (4, 1), (2, 1), (1, 2), (1, 4), (4, 2), (2, 4), (1, 1)]
    turns = [(small, x) for x in clusters] + [(large, (2, 1)), (small, (1, 2)), (large, (2, 1))]
    for tile, cluster in turns:
        config = nk.GemmConfig(tile=tile, cluster=cluster, split_k=1)
        a, b, out = integers(320, 2048), integers(288, 2048).T, integers(320, 288)
        launch = nk.Plan(nk.GemmSpec(dtype="fp16"), config).bind(a, b, out=out)
        graph = updated(graph, launch, make_graph, is_same_size=prod(cluster) == size)
        graph.launch()
        assert torch.equal(out, exact_product(a, b))
        size = prod(cluster)


@pytest.mark.hopper
def test_a_graph_that_the_caller_captures_may_be_updated_to_another_cluster(
    torch, integers, device
):
    stream, clusters = torch.cuda.Stream(), [(1, 2), (2, 1), (4, 1), (4, 2)]
    a, b, out = integers(320, 2048), integers(288, 2048).T, integers(320, 288)

    def captured(cluster):
        config = nk.GemmConfig(tile=(64, 96, 64), cluster=cluster, split_k=1)
        return capture(stream, partial(nk.gemm, a, b, out=out, config=config, stream=stream))

    with device:
        # The driver mishandles an update to no cluster, so (1, 1) only ever comes first.
        for first, second in product([(1, 1), *clusters], clusters):
            executable = check(cu.cuGraphInstantiate(captured(first), 0))
            check(cu.cuGraphExecUpdate(executable, captured(second)))
            out.zero_()
            check(cu.cuGraphLaunch(executable, 0))
            assert torch.equal(out, exact_product(a, b)), (first, second)


def test_graphs_on_a_driver_whose_edges_have_no_data(torch, integers, make_graph, monkeypatch):
    a, b, out = integers(3, 63, 63)
    launches = PLAN.bind(a, b, out=out), PLAN.bind(b, a, out=out)
    symbols, call = [], edges.call_symbol
    monkeypatch.setattr(driver, "driver_version", lambda: (12, 2))
    monkeypatch.setattr(edges, "call_symbol", lambda x, *rest: (symbols.append(x), call(x, *rest)))
    graph = make_graph(launches[0])
    graph.update(launches[1])
    graph.launch()
    assert torch.equal(out, exact_product(b, a))
    assert symbols
    assert not any(each.endswith("_v2") for each in symbols)


def test_an_update_of_another_shape_raises_and_changes_nothing(torch, integers, make_graph):
    a, b, out = integers(3, 64, 64)
    graph = make_graph(PLAN.bind(a, b, out=out))
    with pytest.raises(nk.SpecError, match="the update's are"):
        graph.update(PLAN.bind(*integers(2, 63, 63)))
    graph.launch()
    assert torch.equal(out, exact_product(a, b))


def test_a_graph_keeps_its_tensors_and_scratch_and_then_lets_go(torch, integers, make_graph):
    def bound():
        a, b = integers(63, 63), integers(63, 63)
        return PLAN.bind(a, b, out=out), exact_product(a, b), weakref.ref(a)

    out = integers(63, 63)
    soon(lambda: True)
    idle = torch.cuda.memory_allocated()
    launch, expected, first = bound()
    graph = make_graph(launch)
    launch, _, second = bound()
    torch.cuda._sleep(5 * SLOW)
    graph.launch()
    seen = out.clone()
    graph.update(launch)
    del launch
    assert first() is not None
    assert torch.equal(seen, expected)

    graph.launch()
    torch.cuda.synchronize()
    nk.gemm(out, out)
    assert soon(lambda: first() is None)
    assert second() is not None
    graph.destroy()
    assert soon(lambda: second() is None)
    del expected, seen, _
    assert soon(lambda: torch.cuda.memory_allocated() <= idle)


def test_a_graph_uses_the_callers_scratch_memory(torch, integers, make_graph):
    a, b, out = integers(3, 63, 63)
    workspace = torch.zeros(PLAN.bind(a, b).workspace_bytes, dtype=torch.uint8, device="cuda")
    graph = make_graph(PLAN.bind(a, b, out=out, workspace=workspace))
    graph.launch()
    assert torch.equal(out, exact_product(a, b))
    assert workspace.any()


def test_an_empty_launch_makes_an_empty_graph(integers, make_graph):
    graph = make_graph(PLAN.bind(integers(0, 8), integers(8, 8)))
    graph.update(PLAN.bind(integers(8, 8), integers(8, 0)))
    graph.launch()
    with pytest.raises(nk.SpecError, match=r"steps are \[\]"):
        graph.update(PLAN.bind(integers(8, 8), integers(8, 8)))


def test_refusals(integers, device):
    launch, ones = PLAN.bind(*integers(2, 64, 64)), np.ones((8, 8), "float16")
    for bad in ([], launch, [launch, None]):
        with pytest.raises(nk.SpecError, match="launches is"):
            nk.Graph(bad)
    with pytest.raises(nk.UnsupportedError, match="NumPy"):
        nk.Graph([PLAN.bind(ones, ones)])
    with pytest.raises(nk.SpecError, match="graph is None"):
        launch.populate_graph(None)
    with device:
        graph = check(cu.cuGraphCreate(0))
        launch.populate_graph(graph)
        with pytest.raises(nk.SpecError, match="already has 1 nodes"):
            launch.populate_graph(graph)
        check(cu.cuGraphAddEmptyNode(graph, None, 0))
        with pytest.raises(nk.SpecError, match="not a chain"):
            launch.update_graph(graph)
        check(cu.cuGraphDestroy(graph))


def test_pytorchs_capture(torch, integers):
    a, q = integers(63, 63), torch.randn(8, 40, 400, 64, device="cuda", dtype=torch.bfloat16)
    garbage = [nk.gemm(a, torch.from_dlpack(a)), nk.Graph([PLAN.bind(a, a)])]
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product, attended = nk.gemm(a, a), nk.attention(q, q, q, causal=True)
        garbage.clear()
    for _ in range(2):
        a.copy_(integers(63, 63))
        q.normal_()
        nk.gemm(integers(999, 999), integers(999, 999))
        graph.replay()
        assert torch.equal(product, exact_product(a, a))
        assert torch.equal(attended, nk.attention(q, q, q, causal=True))


@pytest.mark.hopper
def test_a_large_cluster_is_first_launched_inside_a_capture(torch, integers):
    """That asks the driver how many fit the card."""
    a, b, graph = integers(1160, 136), integers(1176, 136).T, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = nk.gemm(a, b, config=nk.GemmConfig(tile=(64, 72, 64), cluster=(4, 2)))
    a.neg_()
    graph.replay()
    assert torch.equal(result, exact_product(a, b))


def test_cupys_capture(cupy):
    a, stream = cupy.zeros((63, 63), "float16"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        result = nk.gemm(a, a)
        graph = stream.end_capture()
        a += 1
        graph.launch()
        assert (result.get() == 63).all()


def test_the_very_first_call_may_be_inside_a_capture(torch, empty_cache):
    script = """
        import torch, nvrtc_kernels as nk
        a, graph = torch.zeros(63, 63, device="cuda").half(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = nk.gemm(a, a)
        a += 1
        graph.replay()
        print(result.unique().item(), nk.stats().compiles)
    """
    assert run_script(script) == "63.0 2"


def test_a_call_in_a_ruined_capture_says_so(torch):
    script = """
        import contextlib, os, torch, nvrtc_kernels as nk
        a, out = torch.zeros(2, 64, 64, device="cuda").half()
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        nk.gemm(a, a, out=out)
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        with contextlib.suppress(RuntimeError):
            stream.synchronize()
        try:
            nk.gemm(a, a, out=out)
        except nk.DeviceError as error:
            print(error, flush=True)
        os._exit(0)  # the capture cannot be ended cleanly
    """
    assert "CAPTURE_INVALIDATED" in run_script(script)
