"""Processes that compile. NVRTC holds a lock for much of its work, so threads gain little."""

import os
import pickle
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from nvrtc_kernels.core.errors import CompileError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import nvrtc_call, toolchain
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.render import Unit

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # versions 2 and 1

# A heap that grows in large steps, on huge pages, and never shrinks takes few page faults.
_MALLOC_TUNING = ":".join(
    f"glibc.malloc.{name}={value}"
    for name, value in {
        "hugetlb": 1,
        "top_pad": 2**26,
        "mmap_threshold": 2**25,
        "trim_threshold": 2**30,
    }.items()
)


def worker_count(jobs: int | None, bytes_each: int) -> int:
    """`jobs`, or else one for each core, but no more than memory holds."""
    return max(1, min(jobs or len(os.sched_getaffinity(0)), available_memory() // bytes_each))


def available_memory() -> int:
    free = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    limits = [1024 * int(kibibytes) for kibibytes in free]
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int((_CGROUP / name).read_text()))
    return min(limits)


class Workers:
    """Starts a process for each thread that is compiling. One that dies fails only its own unit.

    A worker runs a script of ours, so it never imports the user's main module.
    """

    def __init__(self) -> None:
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._all: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._closed = False

    def compile(self, unit: Unit) -> Kernel:
        return compile_unit(unit, lambda *request: self._call(unit, request))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._all:
            process.kill()
        for process in self._all:
            with suppress(OSError), process:  # closes its pipes, and waits
                pass

    def _call(self, unit: Unit, request: tuple[Any, ...]) -> nvrtc_call.Reply:
        try:
            process = self._idle.get_nowait()
        except Empty:
            process = self._start()
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply: nvrtc_call.Reply = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            process.kill()
            raise CompileError(
                f"The process that was compiling {unit.name} died, with status {process.wait()}. "
                "If memory ran out, use fewer jobs."
            ) from None
        self._idle.put(process)
        return reply

    def _start(self) -> subprocess.Popen[bytes]:
        library = Path(toolchain.nvrtc_library())
        # NVRTC 13.0 finds its own builtins only on this path.
        libraries = filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])
        lists = {
            "LD_LIBRARY_PATH": libraries,
            "GLIBC_TUNABLES": filter(None, [_MALLOC_TUNING, os.environ.get("GLIBC_TUNABLES")]),
        }
        with self._lock:
            if self._closed:
                raise CompileError("The build was stopped.")
            process = subprocess.Popen(
                [sys.executable, "-P", "-S", nvrtc_call.__file__],
                env=os.environ | {name: ":".join(each) for name, each in lists.items()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self._all.append(process)
        return process
