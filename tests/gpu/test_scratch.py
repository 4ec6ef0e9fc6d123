"""Scratch memory comes from the operands' library."""

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.runtime.driver import check, cu
from tests.gpu.test_gemm import exact_product
from tests.gpu.test_launch import PLAN
from tests.support.driver import capture
from tests.support.processes import run_script


def test_pytorch_counts_it_and_gets_it_back(torch, integers):
    a, b, out = integers(3, 1001, 1001)
    launch = PLAN.bind(a, b, out=out)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    launch()
    assert torch.cuda.max_memory_allocated() >= before + launch.workspace_bytes > before
    assert torch.cuda.memory_allocated() == before


def test_pytorch_reports_that_there_is_no_room(torch, integers):
    wide = integers(2**22).as_strided((2**20, 2**20), (1, 2))  # its dense copy would take 2 TB
    with pytest.raises(torch.OutOfMemoryError):
        nk.gemm(wide, integers(2**20, 8))


def test_cupy_counts_it(cupy):
    a, out = cupy.ones((2, 1001, 1001), "float16")
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        nk.gemm(a, a, out=out)
    assert (out.get() == 1001).all()
    assert pool.total_bytes() > a.nbytes
    assert pool.used_bytes() == 0


def test_graphs_that_share_a_pool_share_it(torch, integers):
    a, b, out = integers(3, 2001, 2001)
    size, pool, graphs = PLAN.bind(a, b).workspace_bytes, torch.cuda.graph_pool_handle(), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(40):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            nk.gemm(a, b, out=out)
    assert size <= torch.cuda.memory_reserved() - before < 3 * size
    graphs[7].replay()
    assert torch.equal(out, exact_product(a, b))


def test_a_capture_that_pytorch_knows_nothing_of_keeps_it(torch, integers, device):
    (a, b, out), stream = integers(3, 63, 63), torch.cuda.Stream()
    size = PLAN.bind(a, b).workspace_bytes
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), device:
        executable = check(
            cu.cuGraphInstantiate(capture(stream, lambda: nk.gemm(a, b, out=out)), 0)
        )
        others = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for _ in range(64)]
        check(cu.cuGraphLaunch(executable, stream.cuda_stream))
        assert torch.equal(out, exact_product(a, b))
        assert all((each == 7).all() for each in others)


def test_it_needs_no_memory_pool_of_the_drivers(monkeypatch):
    for name in ("cuMemPoolCreate", "cuMemAllocFromPoolAsync", "cuMemAllocAsync"):
        monkeypatch.delattr(cu, name)
    a = np.ones((63, 63), "float16")
    assert (nk.gemm(a, a) == 63).all()


def test_a_call_does_not_ruin_another_threads_capture(torch):
    """The capture must be global, so it needs a process in which JAX has not run."""
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, torch, nvrtc_kernels as nk
        a, out = torch.randint(-3, 4, (2, 3001, 3001), device="cuda", dtype=torch.float16)
        x, graph = a[0].clone(), torch.cuda.CUDAGraph()
        on_host, stream = np.ones((63, 63), "float16"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.cuda.set_stream, stream).result()
            with torch.cuda.graph(graph):
                doubled = x * 2
                results = [pool.submit(nk.gemm, a, a, out=out).result() for _ in range(2)]
                results += [pool.submit(nk.gemm, each, each).result() for each in (a, on_host)]
        graph.replay()
        torch.cuda.synchronize()
        exact = (a.double() @ a.double()).half()
        print(torch.equal(doubled, x * 2), *(torch.equal(each, exact) for each in results[:3]))
        print((results[3] == 63).all())
    """
    assert run_script(script).split() == ["True"] * 5


def test_pytorchs_other_allocator(torch):
    script = """
        import torch, nvrtc_kernels as nk
        a, graph = torch.ones(63, 63, device="cuda").half(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = nk.gemm(a, nk.gemm(a, a))
        graph.replay(), graph.replay()
        print(result.unique().item(), nk.gemm(a, a).unique().item())
    """
    assert run_script(script, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync") == "3968.0 63.0"
