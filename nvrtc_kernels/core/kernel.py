"""A kernel before it is built, and after."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

from nvrtc_kernels.core.params import Params

Dim3 = tuple[int, int, int]

NO_CLUSTER: Dim3 = (1, 1, 1)
MOST_BLOCKS = (2**31 - 1, 65_535, 65_535)
BUILD_BYTES = 400 * 2**20  # the host memory that compiling one of our own mainloops takes


def dim3(size: int | Dim3) -> Dim3:
    return (size, 1, 1) if isinstance(size, int) else size


@dataclass(frozen=True)
class Variant:
    """One of the kernels that a spec can need: a template, and all that goes into it."""

    name: str
    template: str
    traits: Hashable  # the template reads its attributes
    params: Params
    threads: int | Dim3
    shared_bytes: int = 0
    cluster: Dim3 = NO_CLUSTER
    build_bytes: int = BUILD_BYTES
    build_seconds: float = 0.3  # roughly, so that the longest builds can start first
    family: str = "portable"
    precision: str = "accurate"  # of its accumulators
    options: tuple[str, ...] = ()  # for NVRTC, beside the usual ones
    blocks_per_sm: int = 1  # that its registers must allow
    # A user's kernel takes each parameter by itself, and does not wait for the kernel before it.
    is_ours: bool = True

    @property
    def cluster_size(self) -> int:
        return prod(self.cluster)


@dataclass(frozen=True)
class Kernel:
    """A compiled kernel.

    `id` hashes the source, our headers, the options and the target, but not the compiler.
    `path` is its folder in the cache, or its bundle, or None if the cache could not be written.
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
