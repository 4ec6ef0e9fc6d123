"""What the GEMM kernels of every family have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from math import prod
from typing import ClassVar, NamedTuple

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import KernelStep
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.hopper import SLAB_ROW_BYTES
from nvrtc_kernels.ops.quantize.grid import ScaleGrid

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))


class Scaling(Enum):
    """When the sums meet the operands' scales."""

    NONE = "None"
    EACH_TILE = "EachTile"
    EACH_STEP = "EachStep"


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of its operands."""

    dtype_a: DType
    dtype_b: DType
    out_dtype: DType
    a_is_k_major: bool
    b_is_k_major: bool
    scaling: Scaling = Scaling.NONE
    column_group: int = 64  # columns of B that share a scale; 0 if only A has any
    fast: bool = False

    @property
    def converts(self) -> bool:
        """A is MXFP8, and becomes B's dtype as it is loaded."""
        return self.dtype_a.size < self.dtype_b.size

    @property
    def is_fp8(self) -> bool:
        return self.dtype_b.size == 1

    @property
    def promotes(self) -> bool:
        return self.is_fp8 and not self.fast

    @property
    def step_depth(self) -> int:
        """The K of one swizzled row of A."""
        return SLAB_ROW_BYTES // self.dtype_a.size


class Views(NamedTuple):
    """Each has the kernel's batch axes. Then a and b lie as in memory, and their scales as rows
    of a, or columns of b, by K."""

    a: Tensor
    b: Tensor
    c: Tensor | None
    d: Tensor
    a_scales: ScaleGrid | None
    b_scales: ScaleGrid | None


@dataclass(frozen=True)
class Tiling(ABC):
    operands: Operands
    tile: tuple[int, ...]
    cluster: tuple[int, ...]

    batch_axes: ClassVar[int]  # that its tensor maps have

    @property
    @abstractmethod
    def config(self) -> GemmConfig: ...

    @property
    @abstractmethod
    def variant(self) -> Variant: ...

    @abstractmethod
    def step(self, views: Views, transposed: bool, target: Target) -> KernelStep: ...

    @property
    def label(self) -> str:
        operands = self.operands
        layouts = "rc"[not operands.a_is_k_major] + "rc"[operands.b_is_k_major]
        tile, cluster = ("x".join(map(str, each)) for each in (self.tile, self.cluster))
        dtypes = dict.fromkeys((operands.dtype_a.name, operands.dtype_b.name))
        words = [*dtypes, operands.out_dtype.name, layouts, tile, cluster]
        if operands.scaling is not Scaling.NONE:
            words.append(f"{operands.scaling.name.lower()}_{operands.column_group}")
        return "_".join(words + ["fast"] * operands.fast)

    @property
    def operand_tile_bytes(self) -> int:
        tile_m, tile_n, tile_k = self.tile
        return (tile_m * self.operands.dtype_a.size + tile_n * self.operands.dtype_b.size) * tile_k

    @property
    def stores_directly(self) -> bool:
        """Then c and d may have any strides. Otherwise they are row-major, as TMA needs."""
        return self.operands.converts

    def patch_grid(self, m: int, n: int) -> tuple[int, int]:
        """A patch is the part of the result that a cluster computes at one time."""
        return (
            ceil_div(m, self.tile[0] * self.cluster[0]),
            ceil_div(n, self.tile[1] * self.cluster[1]),
        )

    def resident_clusters(self, target: Target) -> int:
        return max(1, target.sm_count // prod(self.cluster))


def require_known_cluster(cluster: tuple[int, ...]) -> None:
    if cluster not in CLUSTERS:
        raise SpecError(f"cluster is {cluster}, which has no kernel. Use one of {CLUSTERS}.")
