"""Calls in a partition of the GPU."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.gpu.test_gemm import exact_product
from tests.gpu.test_launch import PLAN, SLOW

# Notes which SM each block ran on.
WHERE = """__global__ void where(int* used) {
  unsigned sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  used[sm] = 1;
}"""


@pytest.fixture
def partition(torch):
    contexts = pytest.importorskip("torch.cuda.green_contexts")

    @contextmanager
    def entered(sm_count, make_current=True):
        context = contexts.GreenContext.create(num_sms=sm_count, device_id=0)
        torch.cuda.synchronize()
        context.set_context() if make_current else None
        try:
            yield context
            torch.cuda.synchronize()
        finally:
            context.pop_context() if make_current else None

    return entered


@pytest.mark.parametrize("how", ["call", "launch", "graph", "new graph"])
def test_work_follows_a_slow_producer(torch, integers, partition, how):
    a, b, late, out = integers(4, 63, 63)
    launch = PLAN.bind(a, b, out=out)
    graph = nk.Graph([launch])
    works = {"call": lambda: nk.gemm(a, b, out=out), "launch": launch, "graph": graph.launch}
    with partition(16):
        work = works.get(how) or nk.Graph([launch]).launch
        work()
        torch.cuda._sleep(SLOW)
        a.copy_(late)
        work()
        seen = out.clone()
    assert torch.equal(seen, exact_product(late, b))


@pytest.mark.parametrize("by_stream", [False, True])
@pytest.mark.parametrize("sm_count", [8, 16, 24, 64, 128])
def test_operators_in_partitions_of_each_size(torch, integers, partition, sm_count, by_stream):
    shapes = [(271, 4096, 1024), (313, 2560, 1024), (1024, 1024, 1024), (16, 512, 8192)]
    products = [(integers(m, k), integers(n, k).T) for m, n, k in shapes]
    q, k = torch.randn(2, 2, 8, 4096, 64, device="cuda").half()
    attend = lambda: [nk.attention(x, k, k) for x in (q, q[:, :, :1])]
    wanted, used = attend(), torch.zeros(256, dtype=torch.int32, device="cuda")
    where = nk.bind(nk.compile(WHERE, "where"), used, grid=4096, block=1024)
    with (
        partition(sm_count, make_current=not by_stream) as context,
        torch.cuda.stream(context.Stream() if by_stream else None),
    ):
        results, attended = [nk.gemm(a, b) for a, b in products], attend()
        where()
        torch.cuda.current_stream().synchronize()
    assert all(torch.equal(x, exact_product(*y)) for x, y in zip(results, products, strict=True))
    torch.testing.assert_close(attended, wanted, atol=2**-11, rtol=2**-9)
    assert 0 < used.sum() <= sm_count


def test_numpy_operands(partition):
    a = np.ones((63, 63), "float16")
    with partition(16):
        assert (nk.gemm(a, a) == 63).all()


@pytest.mark.hopper
@pytest.mark.parametrize("sm_count", [8, 24])
def test_a_launch_bound_outside_with_any_cluster(torch, integers, partition, sm_count):
    shapes = [(271, 4096, 1024), (313, 2560, 1024), (1024, 1024, 1024), (64, 4096, 512)]
    products = [(integers(m, k), integers(n, k).T) for m, n, k in shapes]
    launches = [nk.Plan(nk.GemmSpec(dtype="fp16")).bind(a, b) for a, b in products]
    for launch in launches:
        launch().zero_()
    with partition(sm_count):
        results = [launch() for launch in launches]
    assert all(torch.equal(x, exact_product(*y)) for x, y in zip(results, products, strict=True))


@pytest.mark.parametrize("as_graph", [False, True])
def test_work_bound_outside_stays_in_the_partition(torch, partition, as_graph):
    used = torch.zeros(256, dtype=torch.int32, device="cuda")
    where = nk.bind(nk.compile(WHERE, "where"), used, grid=4096, block=1024)
    work = nk.Graph([where]).launch if as_graph else where
    work()
    used.zero_()
    with partition(16):
        work()
    assert 0 < used.sum() <= 16
    work()
    assert used.sum() > 16


@pytest.mark.parametrize("then", ["launch", "update", "drop"])
def test_a_graph_outlives_its_partition(torch, integers, partition, then):
    a, b, out = integers(3, 64, 64)
    with partition(16):
        graph = nk.Graph([PLAN.bind(a, b, out=out)])
        graph.launch()
    gc.collect()
    if then == "drop":
        del graph
    else:
        out.zero_()
        graph.update([PLAN.bind(a, b, out=out)]) if then == "update" else None
        graph.launch()
    assert torch.equal(out, exact_product(a, b))
