"""Times work on the GPU's own clock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_float, c_void_p
from itertools import pairwise, starmap
from typing import Any

from nvrtc_kernels.runtime.driver import call_symbol, check, cu

Work = Callable[[], object]  # enqueues on a stream


def time_in_turn(stream: int, works: Sequence[Work]) -> list[float]:
    """The seconds that each takes, when they run back to back."""
    events = [check(cu.cuEventCreate(0)) for _ in range(len(works) + 1)]
    try:
        check(cu.cuEventRecord(events[0], stream))
        for work, event in zip(works, events[1:], strict=True):
            work()
            check(cu.cuEventRecord(event, stream))
        check(cu.cuStreamSynchronize(stream))
        return list(starmap(_seconds_between, pairwise(events)))
    finally:
        for event in events:
            cu.cuEventDestroy(event)


def _seconds_between(start: Any, end: Any) -> float:
    milliseconds = c_float()
    call_symbol("cuEventElapsedTime", byref(milliseconds), c_void_p(int(start)), c_void_p(int(end)))
    return milliseconds.value / 1e3


@contextmanager
def captured(stream: int, works: Sequence[Work]) -> Iterator[Work]:
    """A replay of all the work, free of the host's gaps between launches."""
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    check(cu.cuStreamBeginCapture(stream, mode))
    try:
        for work in works:
            work()
    finally:
        ended = cu.cuStreamEndCapture(stream)
    executable = check(cu.cuGraphInstantiate(check(ended), 0))
    cu.cuGraphDestroy(ended[1])
    try:
        yield lambda: check(cu.cuGraphLaunch(executable, stream))
    finally:
        cu.cuGraphExecDestroy(executable)
