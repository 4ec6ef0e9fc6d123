"""Streams, and keeping operands alive until the work on them ends."""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import OutsideCapture, call_symbol, check, cu, read_handle

DEFAULT_STREAM = 0
LEGACY_STREAM = 1  # another name for it

# For each stream or graph, oldest first: an event, and what must live until that has passed.
held: dict[Hashable, list[tuple[Any, object]]] = {}
_held_lock = threading.RLock()


def stream_handle(stream: Any) -> int:
    """Reads a handle, or a stream object of PyTorch, CuPy, cuda.core or cuda.bindings."""
    if hasattr(stream, "cuda_stream"):
        handle = read_handle(stream.cuda_stream)
    elif hasattr(stream, "stream_id") and stream.device.type == "cuda":  # a generic torch.Stream
        fields = {x: getattr(stream, x) for x in ("stream_id", "device_index", "device_type")}
        handle = sys.modules["torch"].cuda.Stream(**fields).cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = read_handle(stream.__cuda_stream__()[1])
    else:
        handle = read_handle(getattr(stream, "ptr", stream))
    if handle is None:
        raise SpecError(f"stream is {stream!r}. Give a stream object, or its handle as an int.")
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle


@contextmanager
def new_stream() -> Iterator[int]:
    stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        cu.cuStreamDestroy(stream)


def is_capturing(stream: int) -> bool:
    return bool(check(cu.cuStreamIsCapturing(stream)))


def capture_of(stream: int) -> tuple[int, int]:
    """The id of the capture that the stream is in, and the graph that it is filling."""
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    found = map(byref, (status, capture, graph))
    call_symbol("cuStreamGetCaptureInfo_v2", c_void_p(stream), *found, None, None)
    return capture.value, graph.value or 0


def synchronize(stream: int) -> None:
    check(cu.cuStreamSynchronize(stream))


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def hold_until_done(device: Device, stream: int, owners: object) -> None:
    event = new_event()
    check(cu.cuEventRecord(event, stream))
    hold_until(event, (device, stream), owners)


def hold_until(event: Any, queue: Hashable, owners: object) -> None:
    """Takes over the event. Those of one queue must pass in order."""
    with _held_lock:
        held.setdefault(queue, []).append((event, owners))


def release_finished() -> None:
    """Lets go of the operands whose work has ended. Later calls do this on their way."""
    not_ready = cu.CUresult.CUDA_ERROR_NOT_READY
    with _held_lock, OutsideCapture():
        for key, queue in list(held.items()):
            while queue and cu.cuEventQuery(queue[0][0])[0] != not_ready:
                cu.cuEventDestroy(queue.pop(0)[0])
            if not queue:
                held.pop(key, None)
