"""Counts what the cache and the compiler did in this process."""

import threading
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Stats:
    compiles: int = 0
    compile_seconds: float = 0.0
    hits: int = 0  # kernels that the bundle, the cache or the shared tier had
    misses: int = 0  # those that none had, whether or not they were then compiled
    shared_hits: int = 0  # of the hits


_lock = threading.Lock()
_totals = Stats()


def stats() -> Stats:
    """A snapshot of this process's totals."""
    return _totals


def count(**amounts: Any) -> None:
    global _totals
    with _lock:
        sums = {name: getattr(_totals, name) + amount for name, amount in amounts.items()}
        _totals = replace(_totals, **sums)
