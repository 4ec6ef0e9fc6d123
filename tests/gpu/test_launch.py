"""Plans, streams, threads and memory."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.runtime.device import current_context
from tests.gpu.test_gemm import exact_product
from tests.support.processes import run_script

PLAN = nk.Plan(nk.GemmSpec(dtype="fp16", layout_b="row"))
SLOW = 200_000_000  # cycles: a tenth of a second


def test_a_bound_launch_reads_its_operands_anew(torch, integers):
    a, b, out = integers(3, 64, 64)
    launch = PLAN.bind(a, b, alpha=2, out=out)
    assert launch.workspace_bytes == 0
    for _ in range(2):
        a.copy_(integers(64, 64))
        PLAN(b, b, alpha=3)
        assert launch() is out
        assert torch.equal(out, 2 * exact_product(a, b))


def test_the_caller_may_supply_the_scratch_memory(torch, integers):
    a, b = integers(64, 7), integers(7, 63)
    size = PLAN.bind(a, b).workspace_bytes
    workspace = torch.zeros(size, dtype=torch.uint8, device="cuda")
    assert torch.equal(PLAN.bind(a, b, workspace=workspace)(), exact_product(a, b))
    assert workspace.any()
    with pytest.raises(nk.SpecError, match=f"at least {size:,}"):
        PLAN.bind(a, b, workspace=workspace[:-1])


def test_a_warm_call_renders_and_lowers_nothing(torch, integers, monkeypatch):
    nk.gemm(integers(64, 64), integers(64, 64), alpha=2)
    monkeypatch.delattr("nvrtc_kernels.plans.build.render")
    monkeypatch.setattr(nk.GemmSpec, "_lower", None)
    a, b = integers(2, 64, 64)
    assert torch.equal(nk.gemm(a, b, alpha=3), 3 * exact_product(a, b))


def test_a_built_spec_runs_with_compiling_off(empty_cache):
    nk.build(nk.GemmSpec(range(1, 3000), 1024, 72, dtype="fp16"))
    script = """
        import numpy as np, nvrtc_kernels as nk
        weights = np.ones((1024, 72), "float16")
        rows = (1, 7, 300, 1111, 2999)
        print(all((nk.gemm(np.ones((m, 72), "float16"), weights.T) == 72).all() for m in rows))
    """
    assert run_script(script, NVRTC_KERNELS_NO_COMPILE="1") == "True"


def test_one_shape_built_for_the_architecture_runs_on_this_card(empty_cache, device):
    nk.build(nk.GemmSpec(40, 1024, 2048, batch=8, dtype="fp16"), device.target.name)
    script = """
        import numpy as np, nvrtc_kernels as nk
        x, weights = np.ones((8, 40, 2048), "float16"), np.ones((8, 1024, 2048), "float16")
        print(all((nk.gemm(x, w.swapaxes(-1, -2)) == 2048).all() for w in (weights, weights[0])))
    """
    assert run_script(script, NVRTC_KERNELS_NO_COMPILE="1") == "True"


def test_a_child_forked_after_a_build_can_use_the_gpu(empty_cache, device):
    script = f"""
        import os, nvrtc_kernels as nk
        spec, config = nk.GemmSpec(64, 64, 64), nk.GemmConfig(tile=(64, 64, 64))
        nk.build(spec, "{device.target.name}", config)
        if os.fork() == 0:
            os._exit(0 if nk.check(spec, config) else 1)
        print(os.wait()[1])
    """
    assert run_script(script) == "0"


def test_a_new_thread_works_and_keeps_its_context(torch, integers):
    a, b, out = integers(3, 64, 64)

    def call():
        before = int(current_context()[1])
        nk.gemm(a, b, out=out)
        return before, int(current_context()[1])

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call).result() == (0, 0)
    assert torch.equal(out, exact_product(a, b))


def test_threads_do_not_mix_up_their_arguments(torch, integers):
    def work(a):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [nk.gemm(a, a.T) for _ in range(300)]
            return bool((torch.stack(results) == exact_product(a, a.T)).all())

    operands = [integers(64, 63 + i % 2) for i in range(8)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, operands))


@pytest.mark.parametrize("how", ["current", "object", "handle", "generic"])
def test_a_call_on_another_stream_follows_its_slow_producer(torch, integers, how):
    a, b, late = integers(3, 64, 64)
    nk.gemm(a, b)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW)
        a.copy_(late)
        if how == "current":
            result = nk.gemm(a, b)
    if how != "current":
        fields = {x: getattr(stream, x) for x in ("stream_id", "device_index", "device_type")}
        given = {"object": stream, "handle": stream.cuda_stream, "generic": torch.Stream(**fields)}
        result = nk.gemm(a, b, stream=given[how])
    stream.synchronize()
    assert torch.equal(result, exact_product(late, b))


@pytest.mark.parametrize("handle", [1, 2], ids=["legacy", "per-thread"])
def test_the_default_streams_by_their_handles(torch, integers, handle):
    a, b, late = integers(3, 63, 63)
    torch.cuda._sleep(SLOW)
    a.copy_(late)
    assert torch.equal(nk.gemm(a, b, stream=handle), exact_product(late, b))


def test_cupys_streams(cupy):
    a, stream = cupy.zeros((64, 64), "float16"), cupy.cuda.Stream(non_blocking=True)
    spin = f"for (auto start = clock64(); clock64() < start + {SLOW};);"
    wait = cupy.RawKernel(f'extern "C" __global__ void wait() {{ {spin} }}', "wait")
    nk.gemm(a, a)
    cupy.cuda.Device().synchronize()
    with stream:
        wait((1,), (1,), ())
        a += 1
        current = nk.gemm(a, a)
    given = nk.gemm(a, a, stream=stream)
    stream.synchronize()
    assert (current.get() == 64).all()
    assert (given.get() == 64).all()


def test_operands_live_until_the_work_on_another_stream_ends(torch, integers):
    a, b, stream = integers(64, 64), integers(64, 64), torch.cuda.Stream()
    nk.gemm(a, b), nk.gemm(b, b)  # so that both calls below are warm
    alive = weakref.ref(a)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10 * SLOW)
    nk.gemm(a, b, stream=stream)
    del a
    assert alive() is not None
    stream.synchronize()
    nk.gemm(b, b)
    assert alive() is None


def test_100000_calls_leak_no_memory(torch, integers):
    aligned, misaligned = integers(64, 64), integers(63, 63)

    def held_after(calls):
        for _ in range(calls // 10):
            nk.gemm(misaligned, misaligned)
            for _ in range(9):
                nk.gemm(aligned, aligned)
        torch.cuda.synchronize()
        gc.collect()
        on_device = torch.cuda.memory_allocated()
        return tracemalloc.get_traced_memory()[0], on_device

    held_after(1000)
    tracemalloc.start()
    try:
        before, after = held_after(1000), held_after(100_000)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 50_000
    assert after[1] == before[1]
