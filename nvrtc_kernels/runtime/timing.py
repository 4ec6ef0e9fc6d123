"""Times work on the GPU's own clock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from nvrtc_kernels.runtime.driver import check, cu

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
        return [check(cu.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(events)]
    finally:
        for event in events:
            cu.cuEventDestroy(event)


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
