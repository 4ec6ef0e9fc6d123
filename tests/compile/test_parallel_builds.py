import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from select import select

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.jit import toolchain, workers
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.render import render
from tests.support.processes import finish, start

pytestmark = pytest.mark.usefixtures("empty_cache")

SPEC = nk.GemmSpec(32, 64, 128, batch=16)
SMALL = [nk.GemmConfig(tile=(*tile, 64), split_k=1) for tile in ((64, 64), (64, 128), (128, 64))]


def test_processes_build_what_one_would(tmp_path, monkeypatch):
    parallel = nk.build(SPEC, "sm_90a", SMALL, jobs=2)
    monkeypatch.setenv("NVRTC_KERNELS_CACHE", str(tmp_path / "other"))
    serial = nk.build(SPEC, "sm_90a", SMALL)
    assert len(serial) == 4
    assert [(k.id, k.cubin) for k in parallel] == [(k.id, k.cubin) for k in serial]


def test_one_by_index_or_all(monkeypatch):
    monkeypatch.setattr(nk.GemmSpec, "_candidates", lambda *_: SMALL[:2])
    first, copy, second = nk.build(SPEC, "sm_90a", "all", jobs=None)
    assert nk.build(SPEC, "sm_90a", 1) == [second, copy]
    assert nk.build(SPEC, "sm_90a", SMALL[0]) == [first, copy]
    with pytest.raises(nk.SpecError, match="index from 0 to 1"):
        nk.build(SPEC, "sm_90a", 2)


def test_many_threads_compile_each_kernel_once():
    before = nk.stats().compiles
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda config: nk.build(SPEC, "sm_90a", config), SMALL * 4))
    assert results == results[:3] * 4
    assert nk.stats().compiles == before + 4


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import nvrtc_kernels as nk\n"
        "print('once')\n"
        "print(len(nk.build(nk.GemmSpec(), 'sm_90a', nk.GemmConfig(tile=(64, 64, 64)), jobs=2)))\n"
    )
    assert finish(start(script)).stdout == "once\n3\n"


def test_workers_are_limited_by_memory_too(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(workers, "available_memory", lambda: 4 * 2**30)
    light, heavy = (
        SPEC._variants(HOPPER, config)[0].build_bytes
        for config in (None, nk.GemmConfig(schedule="pingpong"))
    )
    assert [workers.worker_count(jobs, light) for jobs in (None, 64, 3)] == [10, 10, 3]
    assert workers.worker_count(None, heavy) == 1


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert workers.available_memory() > 10**8
    (tmp_path / "memory.max").write_text("1000000\n")
    assert workers.available_memory() == 10**6


def test_a_worker_that_dies_fails_only_its_own_spec(monkeypatch):
    dump = workers.pickle.dump
    children = []
    start_worker = workers.Workers._start

    def remember(self):
        children.append(start_worker(self))
        return children[-1]

    def kill_on_fp16(request, pipe):
        dump(request, pipe)
        if b"nk_gemm_sm90_fp16" in request[1]:
            next(child for child in children if child.stdin is pipe).kill()

    monkeypatch.setattr(workers.Workers, "_start", remember)
    monkeypatch.setattr(workers.pickle, "dump", kill_on_fp16)
    specs = [(nk.GemmSpec(dtype=dtype), SMALL[0]) for dtype in ("fp16", "bf16")]
    with pytest.raises(
        nk.CompileError, match=r'1 failed.*\n.*dtype = "fp16".* died, with status -9'
    ):
        nk.precompile(specs, jobs=2)
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")
    assert len(nk.precompile(specs[1:])) == 2


def test_a_worker_that_is_suspended_in_its_reply_still_sends_all_of_it(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    load = workers.pickle.load

    def suspend_and_load(pipe):
        (child,) = pool._all
        select([pipe], [], [])
        time.sleep(0.5)  # until the pipe is full
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        child.send_signal(signal.SIGCONT)
        child.stdin.close()  # so that a short reply fails, and does not hang
        return load(pipe)

    monkeypatch.setattr(workers.pickle, "load", suspend_and_load)
    unit = render(SPEC._variants(HOPPER, SMALL[0])[0], HOPPER.name)
    with closing(workers.Workers()) as pool:
        assert pool.compile(unit).cubin == compile_unit(unit).cubin


def test_any_executor_will_do_if_its_toolchain_is_ours(monkeypatch):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert all(kernel.path for kernel in nk.precompile([(SPEC, SMALL[0])], executor=executor))
        versions = {**toolchain.versions(), "nvrtc": "99.0"}
        monkeypatch.setattr(toolchain, "versions", lambda: versions)
        with pytest.raises(nk.CompileError, match="Install the same packages"):
            nk.precompile([(SPEC, SMALL[0])], executor=executor)
