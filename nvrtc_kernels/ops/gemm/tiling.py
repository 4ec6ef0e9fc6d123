"""What the GEMM kernels of every family have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import KernelStep
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.gemm.config import GemmConfig

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of its operands. Its result is always row-major."""

    dtype: DType
    out_dtype: DType
    a_is_k_major: bool
    b_is_k_major: bool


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
    def step(
        self, a: Tensor, b: Tensor, c: Tensor | None, d: Tensor, transposed: bool, target: Target
    ) -> KernelStep:
        """The tensors have `batch_axes` batch axes, then their matrix as it lies in memory."""

    @property
    def label(self) -> str:
        operands = self.operands
        layouts = "rc"[not operands.a_is_k_major] + "rc"[operands.b_is_k_major]
        tile, cluster = ("x".join(map(str, each)) for each in (self.tile, self.cluster))
        return f"{operands.dtype}_{operands.out_dtype}_{layouts}_{tile}_{cluster}"

    @property
    def operand_tile_bytes(self) -> int:
        return (self.tile[0] + self.tile[1]) * self.tile[2] * self.operands.dtype.size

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
