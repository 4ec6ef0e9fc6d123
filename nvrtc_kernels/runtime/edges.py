"""A graph's edges. A programmatic one lets a kernel start before the one ahead of it ends.

These call the driver directly. cuda-bindings 13 has only the forms that need CUDA 12.3, and some of
its releases return edge data that they have already freed.
"""

from ctypes import Structure, byref, c_size_t, c_ubyte, c_void_p
from typing import NamedTuple

from nvrtc_kernels.runtime import driver
from nvrtc_kernels.runtime.driver import call_symbol

_FIRST_WITH_DATA = 12, 3
_PROGRAMMATIC = 1  # both the port and the type


class _EdgeData(Structure):
    _fields_ = (
        ("from_port", c_ubyte),
        ("to_port", c_ubyte),
        ("type", c_ubyte),
        ("reserved", c_ubyte * 5),
    )


class Edge(NamedTuple):
    source: int
    sink: int
    is_programmatic: bool


def have_data() -> bool:
    """If not, every edge is a plain one."""
    return driver.driver_version() >= _FIRST_WITH_DATA


def add(graph: int, source: int, sink: int, is_programmatic: bool) -> None:
    ends = c_void_p(graph), byref(c_void_p(source)), byref(c_void_p(sink))
    if is_programmatic:
        data = _EdgeData(from_port=_PROGRAMMATIC, type=_PROGRAMMATIC)
        call_symbol("cuGraphAddDependencies_v2", *ends, byref(data), c_size_t(1))
    else:
        call_symbol("cuGraphAddDependencies", *ends, c_size_t(1))


def read(graph: int) -> list[Edge]:
    count = c_size_t()

    def fill(sources: object, sinks: object, data: object) -> None:
        if have_data():
            call_symbol("cuGraphGetEdges_v2", c_void_p(graph), sources, sinks, data, byref(count))
        else:
            call_symbol("cuGraphGetEdges", c_void_p(graph), sources, sinks, byref(count))

    fill(None, None, None)
    sources, sinks, data = ((kind * count.value)() for kind in (c_void_p, c_void_p, _EdgeData))
    if count.value:
        fill(sources, sinks, data)
    return [Edge(a, b, bool(x.type)) for a, b, x in zip(sources, sinks, data, strict=True)]
