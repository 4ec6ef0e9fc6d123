"""Scratch memory. It comes from the operands' library, so that library accounts for it."""

import weakref
from functools import cache
from typing import Any

from nvrtc_kernels.runtime import retention, streams
from nvrtc_kernels.runtime.arrays.library import Library, StreamLibrary
from nvrtc_kernels.runtime.arrays.plain import PLAIN
from nvrtc_kernels.runtime.device import Device, get_device
from nvrtc_kernels.runtime.driver import OutsideCapture, check, cu


class LastingScratch:
    """For a graph. Its holder must not let go while a launch may still use it."""

    def __init__(self, library: Library, ordinal: int, size: int) -> None:
        self.size, self.address = size, 0
        if size:
            # A graph may run on any stream, so no earlier work may still be using this memory.
            with get_device(ordinal) as device, library.allocating_on(_idle_stream(device), device):
                self._owner, self.address = library.scratch(size, ordinal)
                streams.synchronize(_idle_stream(device))


# By capture and stream: those launches run one after another, so they can share.
_captured = weakref.WeakValueDictionary[tuple[int, int], LastingScratch]()


def take(library: Library, ordinal: int, size: int, stream: int) -> tuple[Any, int]:
    """For one run, on the stream that the library allocates on.

    Returns the memory's owner, or None if a graph that is being captured owns it, and its address.
    """
    with OutsideCapture():
        if stream and streams.is_capturing(stream):  # the default stream cannot be captured
            capture, graph = streams.capture_of(stream)
            if not library.pools_capture(capture):
                return None, _for_capture(library, ordinal, size, (capture, stream), graph)
        return library.scratch(size, ordinal)


def _for_capture(
    library: Library, ordinal: int, size: int, key: tuple[int, int], graph: int
) -> int:
    """Memory that lives as long as the graph. One with allocation nodes could not be a child."""
    scratch = _captured.get(key)
    if scratch is None or scratch.size < size:
        retention.release_unused()
        # JAX allocates in threads of its own, which would ruin the capture.
        source = library if isinstance(library, StreamLibrary) else PLAIN
        scratch = _captured[key] = LastingScratch(source, ordinal, size)
        retention.Retained(graph, scratch)
    return scratch.address


@cache
def _idle_stream(device: Device) -> int:
    return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
