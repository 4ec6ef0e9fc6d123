"""Streams, and keeping operands alive until the work on them ends."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import check, cu, outside_capture

DEFAULT_STREAM = 0

# For each stream, oldest first: an event, and what must live until that has passed.
held: dict[tuple[Device, int], list[tuple[Any, object]]] = {}
_held_lock = threading.RLock()


def stream_handle(stream: Any) -> int:
    """Reads a handle, or a stream object of PyTorch, CuPy, cuda.core or cuda.bindings."""
    if type(stream) is int:
        handle = stream
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "getPtr"):
        handle = int(stream)
    else:
        handle = getattr(stream, "ptr", stream)
    if isinstance(handle, bool) or not hasattr(handle, "__index__") or not 0 <= handle < 2**64:
        raise SpecError(f"stream is {stream!r}. Give a stream object, or its handle as an int.")
    return operator.index(handle)


@contextmanager
def new_stream() -> Iterator[int]:
    stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        cu.cuStreamDestroy(stream)


def is_capturing(stream: int) -> bool:
    return bool(check(cu.cuStreamIsCapturing(stream)))


def synchronize(stream: int) -> None:
    check(cu.cuStreamSynchronize(stream))


def hold_until_done(device: Device, stream: int, owners: object) -> None:
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    check(cu.cuEventRecord(event, stream))
    with _held_lock:
        held.setdefault((device, stream), []).append((event, owners))


def release_finished() -> None:
    """Lets go of the operands whose work has ended. Later calls do this on their way."""
    not_ready = cu.CUresult.CUDA_ERROR_NOT_READY
    with _held_lock, outside_capture():
        for key, queue in list(held.items()):
            while queue and cu.cuEventQuery(queue[0][0])[0] != not_ready:
                cu.cuEventDestroy(queue.pop(0)[0])
            if not queue:
                held.pop(key, None)
