"""Many processes on one cache folder."""

import signal
import time

import pytest

from nvrtc_kernels.jit import lock
from tests.compile.test_cache import get
from tests.support.processes import finish, start

pytestmark = pytest.mark.usefixtures("empty_cache")

# Its compile is slowed, so that other processes are sure to arrive during it.
SLOW_BUILD = """
import sys, time
from nvrtc_kernels.core.dtypes import BF16
from nvrtc_kernels.jit import cache, render
from nvrtc_kernels.ops.copy.lowering import copy_variant

def slow_compile(unit, compile_unit=cache.compile_unit):
    print("compiling", flush=True)
    time.sleep(float(sys.argv[1]))
    return compile_unit(unit)

unit = render.render(copy_variant(BF16, BF16), "sm_90a")
print(len(cache.get_kernel(unit, slow_compile).cubin))
"""


@pytest.fixture
def compiling_process():
    with start("-c", SLOW_BUILD, 3) as process:
        assert process.stdout.readline() == "compiling\n"
        yield process
        process.kill()


def test_sixteen_processes_compile_one_kernel_once():
    results = [finish(each) for each in [start("-c", SLOW_BUILD, 4) for _ in range(16)]]
    assert [result.returncode for result in results] == [0] * 16
    assert sum("compiling" in result.stdout for result in results) == 1
    assert {result.stdout.split()[-1] for result in results} == {str(len(get()[0].cubin))}


def test_a_killed_compiler_holds_nobody_up(compiling_process):
    compiling_process.kill()
    started = time.monotonic()
    assert get()[1]
    assert time.monotonic() - started < lock.SILENCE_SECONDS


def test_a_stopped_compiler_costs_a_bounded_wait(compiling_process, monkeypatch, caplog):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.5)
    compiling_process.send_signal(signal.SIGSTOP)
    assert get()[1]
    assert "compiling it here instead" in caplog.text


def test_a_slow_compiler_is_waited_for(compiling_process, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 2)
    assert not get()[1]
