"""What the GEMM kernels of every family have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import prod
from typing import ClassVar, NamedTuple

from nvrtc_kernels.core.dtypes import FP8, FP64, INT64, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.outcome import Outcome
from nvrtc_kernels.ops.hopper import SLAB_ROW_BYTES
from nvrtc_kernels.ops.quantize.grid import ScaleGrid

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))

_MANY_PATCHES = 8  # along a side of the result
_SMS_IN_LARGE_CLUSTERS = 10 / 11


class Scaling(Enum):
    """When the sums meet the operands' scales."""

    NONE = "None"
    EACH_TILE = "EachTile"
    EACH_STEP = "EachStep"


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of its problem. If it is transposed, its A is the caller's b."""

    dtype_a: DType
    dtype_b: DType
    a_is_k_major: bool
    b_is_k_major: bool
    outcome: Outcome
    scaling: Scaling = Scaling.NONE
    column_group: int = 64  # columns of B that share a scale; 0 if only A has any
    precision: str = "accurate"
    narrow: bool = False  # B is a few rows of the caller's a
    grouped: bool = False
    turned: bool = False  # A and B change places once more, and c and d are transposed in passing

    @property
    def out_dtype(self) -> DType:
        return self.outcome.out_dtype

    @property
    def converts(self) -> bool:
        """A is MXFP8, and becomes B's dtype as it is loaded."""
        return self.dtype_a.size < self.dtype_b.size

    @property
    def is_fp8(self) -> bool:
        return self.dtype_b in FP8

    @property
    def fast(self) -> bool:
        return self.precision == "fast"

    @property
    def promotes(self) -> bool:
        return self.is_fp8 and not self.fast

    @property
    def is_full_precision(self) -> bool:
        """fp64, or fp32 with all its bits."""
        return self.dtype_a.size >= 4 and self.precision != "tf32"

    @property
    def stores_directly(self) -> bool:
        """In the `hopper` family: without TMA."""
        is_wide = self.out_dtype is FP64 or self.outcome.acc_dtype is INT64
        return self.narrow or self.is_full_precision or is_wide

    @property
    def scheduler(self) -> str:
        return "group" if self.grouped else "batch"

    @cached_property
    def may_narrow(self) -> bool:
        """Whether a kernel can run at less than its width, so that tiles fill a wave."""
        is_plain = not (self.stores_directly or self.grouped or self.outcome.paired)
        return is_plain and self.a_is_k_major and self.b_is_k_major and self.dtype_a.size == 2

    @property
    def may_turn(self) -> bool:
        return self.may_narrow and self.outcome.may_turn

    @property
    def step_depth(self) -> int:
        """The K of one swizzled row of A."""
        return SLAB_ROW_BYTES // self.dtype_a.size

    @property
    def parts(self) -> tuple[int, int]:
        """How many tensors a tile of A, and of B, comes from."""
        weights = 1 + self.outcome.paired
        return (weights, 1) if self.outcome.transposed else (1, weights)


class Factor(NamedTuple):
    data: Tensor
    scales: ScaleGrid | None

    def transposed(self) -> "Factor":
        return Factor(self.data.transposed(), self.scales and self.scales.transposed())


class Views(NamedTuple):
    """Each has the kernel's batch axes. Then a and b lie as in memory, and their scales as rows
    of a, or columns of b, by K. A paired operand has two factors."""

    a: list[Factor]
    b: list[Factor]
    c: Tensor | None
    d: Tensor
    offsets: Tensor | None
    inputs: dict[str, Argument]


@dataclass(frozen=True)
class Tiling(ABC):
    operands: Operands
    tile: tuple[int, ...]
    cluster: tuple[int, ...]
    stages: int | None  # unset only if CUTLASS chooses

    batch_axes: ClassVar[int]  # that it can address
    tests_alpha: ClassVar[bool] = True  # and leaves the product out if that is 0

    @property
    @abstractmethod
    def config(self) -> GemmConfig: ...

    @property
    @abstractmethod
    def variant(self) -> Variant: ...

    @abstractmethod
    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None: ...

    @property
    def widest(self) -> "Tiling":
        """Tilings that differ only in what is set at launch share this one's kernel."""
        return self

    @property
    def writes_any_view(self) -> bool:
        """Or else only those that TMA can."""
        return not self.operands.turned

    @property
    def narrows(self) -> bool:
        return False

    @property
    def one_wave_stages(self) -> int | None:
        """If no block has a second tile."""
        return self.stages

    @property
    def has_short_steps(self) -> bool:
        return False

    @property
    def shares_its_sm(self) -> bool:
        return False

    @property
    def can_split(self) -> bool:
        return False

    @property
    def stores_directly(self) -> bool:
        """Without TMA. Then c is read that way too, with any strides."""
        return False

    @property
    def label(self) -> str:
        operands = self.operands
        layouts = "rc"[not operands.a_is_k_major] + "rc"[operands.b_is_k_major]
        tile, cluster = ("x".join(map(str, each)) for each in (self.tile, self.cluster))
        dtypes = dict.fromkeys((operands.dtype_a.name, operands.dtype_b.name))
        words = [*dtypes, operands.out_dtype.name, layouts, tile, cluster]
        if operands.scaling is not Scaling.NONE:
            words.append(f"{operands.scaling.name.lower()}_{operands.column_group}")
        words += [operands.precision] * (operands.precision != "accurate")
        return "_".join(words + ["grouped"] * operands.grouped + operands.outcome.label)

    @property
    def operand_tile_bytes(self) -> int:
        tile_m, tile_n, tile_k = self.tile
        return (tile_m * self.operands.dtype_a.size + tile_n * self.operands.dtype_b.size) * tile_k

    @cached_property
    def result_tile(self) -> tuple[int, int]:
        """Paired operands each take half of the MMAs' tile."""
        return self.tile[0] // self.operands.parts[0], self.tile[1] // self.operands.parts[1]

    def within_pairs(self) -> "Tiling":
        """The same kernel, in clusters that any partition of a GPU can run."""
        if prod(self.cluster) <= 2:
            return self
        if not self.narrows:
            raise UnsupportedError(
                f"cluster is {self.cluster}, which a partition of a GPU may have no room for. Use "
                "at most two blocks."
            )
        return replace(self, cluster=(2, 1) if self.cluster[0] >= self.cluster[1] else (1, 2))

    def patch_grid(self, m: int, n: int) -> tuple[int, int]:
        """A patch is the part of the result that a cluster computes at one time."""
        return (
            ceil_div(m, self.result_tile[0] * self.cluster[0]),
            ceil_div(n, self.result_tile[1] * self.cluster[1]),
        )

    def runs_across(self, patch_rows: int, patch_columns: int) -> bool:
        """Whether neighbouring blocks lie in one row. L2 merges their requests for one line, which
        matters most for the operand that few blocks read, since that comes from memory."""
        is_tall = patch_columns < min(patch_rows, _MANY_PATCHES)
        return is_tall and self.narrows and self.cluster == (1, 1)

    def resident_clusters(self, target: Target) -> int:
        """At the most."""
        return max(1, target.sm_count // prod(self.cluster))

    def sure_clusters(self, target: Target) -> int:
        """That run at once on any such card. A cluster lies within one GPC, and those differ."""
        blocks = prod(self.cluster)
        return max(
            1, int(target.sm_count * (_SMS_IN_LARGE_CLUSTERS if blocks > 2 else 1)) // blocks
        )


def require_known_cluster(cluster: tuple[int, ...]) -> None:
    if cluster not in CLUSTERS:
        raise SpecError(f"cluster is {cluster}, which has no kernel. Use one of {CLUSTERS}.")
