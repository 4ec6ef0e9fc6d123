"""Keeps Python objects alive for as long as a graph that we do not own can use their memory.

The driver counts the references of the graph, its clones, its executables and their launches. When
the last goes it calls a destructor on a thread of its own, where Python must not run. So that only
posts a semaphore, which later calls look at.
"""

import ctypes
import threading
from typing import Any

from nvrtc_kernels.runtime.driver import check, cu

_libc = ctypes.CDLL(None)
_lock = threading.RLock()
_retained: list["Retained"] = []


class Retained:
    def __init__(self, graph: int, owners: object) -> None:
        self.graph, self._owners = graph, owners
        self._semaphore = (ctypes.c_long * 4)()  # a sem_t
        _libc.sem_init(self._semaphore, 0, 0)
        destructor = cu.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        no_sync = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        self._object: Any = check(
            cu.cuUserObjectCreate(ctypes.addressof(self._semaphore), destructor, 1, no_sync)
        )
        # The semaphore must outlast the interpreter, because a graph may.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._semaphore))
        move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        check(cu.cuGraphRetainUserObject(graph, self._object, 1, move))
        with _lock:
            _retained.append(self)

    def _unused(self) -> bool:
        if _libc.sem_trywait(self._semaphore):
            return False
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._semaphore))
        return True


def release_unused() -> None:
    with _lock:
        _retained[:] = [each for each in _retained if not each._unused()]


def replace_retained(graph: int, owners: object) -> None:
    """The graph lets go of what it held for us. Its executables keep that until updated."""
    with _lock:
        release_unused()
        for each in _retained:
            if each.graph == graph:
                # Fails, harmlessly, if that was an earlier graph with the same handle.
                cu.cuGraphReleaseUserObject(graph, each._object, 1)
                each.graph = 0
        Retained(graph, owners)
