"""A kernel before it is built, and after."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from nvrtc_kernels.core.params import Params


@dataclass(frozen=True)
class Variant:
    """One of the kernels that a spec can need: a template, and all that goes into it."""

    name: str
    template: str
    traits: Hashable  # the template reads its attributes
    params: Params
    threads: int
    shared_bytes: int = 0
    cluster_size: int = 1


@dataclass(frozen=True)
class Kernel:
    """A compiled kernel.

    `id` hashes the source, our headers, the options and the target, but not the compiler.
    `path` is its folder in the cache, or None if the cache could not be written.
    """

    name: str
    id: str
    target: str
    nvrtc_version: tuple[int, int]
    source: str = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)
    path: Path | None = field(default=None, compare=False)

    @property
    def registers(self) -> int:
        """Registers a thread at launch, from ptxas's report."""
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def spill_bytes(self) -> int:
        """Bytes of register spill stores, from ptxas's report."""
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))
