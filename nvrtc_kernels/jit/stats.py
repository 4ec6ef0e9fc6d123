"""Counts what the cache and the compiler did in this process."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    compiles: int = 0
    compile_seconds: float = 0.0
    hits: int = 0  # kernels that the cache had


_lock = threading.Lock()
_totals = Stats()


def stats() -> Stats:
    """A snapshot of this process's totals."""
    return _totals


def count(*, compiles: int = 0, compile_seconds: float = 0.0, hits: int = 0) -> None:
    global _totals
    with _lock:
        _totals = Stats(
            _totals.compiles + compiles,
            _totals.compile_seconds + compile_seconds,
            _totals.hits + hits,
        )
