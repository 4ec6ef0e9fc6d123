"""The protocol that every family of GEMM kernels meets."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.families import Family
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.paths import Operands, Scaling, direct_path, require_path
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.gemm.shapes import Groups
from nvrtc_kernels.ops.quantize.grid import ScaleGrid

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))

_SMS_IN_LARGE_CLUSTERS = 10 / 11
_SWIZZLE_HEIGHT = 2048  # rows: about the side of the square that a full grid covers
_MANY_TILES = 8  # along a side of the result

TileGrid = tuple[int, int]  # cluster tiles, down and across


class Factor(NamedTuple):
    data: Tensor
    scales: ScaleGrid | None

    def transposed(self) -> "Factor":
        return Factor(self.data.transposed(), self.scales and self.scales.transposed())


class Views(NamedTuple):
    """Each has the kernel's batch axes. Then a and b lie as in memory, and their scales as rows
    of a, or columns of b, by K. A pair has two factors, unless it is interleaved."""

    a: list[Factor]
    b: list[Factor]
    c: Tensor | None
    d: list[Tensor]  # the results that are matrices
    shape: Shape  # of each of those
    reduced: list[Tensor]  # the other results, with the caller's batch axes
    offsets: Tensor | None
    inputs: dict[str, Argument]
    row_indices: Tensor | None  # if the rows of a are gathered


@dataclass(frozen=True)
class GemmKernel(Family):
    """One way to launch one kernel. Its template reads its attributes."""

    operands: Operands
    tile: tuple[int, ...]
    cluster: tuple[int, ...]
    stages: int | None  # unset only if CUTLASS chooses
    joined: int = field(default=1, kw_only=True)  # splits of each tile, which one cluster adds up

    batch_axes: ClassVar[int] = 2  # that it can address
    has_split_k: ClassVar[bool] = True
    has_groups: ClassVar[bool] = True
    tests_alpha: ClassVar[bool] = True  # and leaves the product out if that is 0

    # Which kernels there are.

    @classmethod
    def paths(cls, spec: GemmFields, config: GemmConfig, shape: ProblemShape) -> list[Operands]:
        """Those that agree with `config`, and suit this shape."""
        require_path(spec, config)
        return [direct_path(spec, transposed=spec._result_layout == "col")]

    @classmethod
    @abstractmethod
    def kernels(
        cls, operands: Operands, config: GemmConfig, target: Target
    ) -> Sequence["GemmKernel"]:
        """Those that agree with the fields that `config` sets. Refuses it if there is none."""

    @classmethod
    def tuning_extras(cls, spec: GemmFields, operands: Operands) -> Sequence[Self]:
        """What tuning tries beside the defaults."""
        return ()

    # What one costs, and how it is built and launched.

    def mma_microseconds(self, target: Target) -> float:
        """Of one step along K. A family that offers one kernel at a time need not say."""
        return 0

    @property
    @abstractmethod
    def variant(self) -> Variant: ...

    @abstractmethod
    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None: ...

    # What a family may override.

    @property
    def config(self) -> GemmConfig:
        """The one that picks this kernel."""
        cluster = (*self.cluster, self.joined) if self.joined > 1 else None
        return GemmConfig(family=self.family, tile=self.tile, stages=self.stages, cluster=cluster)

    @property
    def compiled(self) -> Self:
        """Those that differ only in launch arguments share this one's code."""
        return replace(self, joined=1) if self.joined > 1 else self

    @property
    def writes_any_view(self) -> bool:
        """Or else only those that TMA can."""
        return True

    @property
    def stores_directly(self) -> bool:
        """Without TMA. Then c is read that way too, with any strides."""
        return False

    @property
    def stores_by_tma(self) -> bool:
        """Where it can. A kernel that stores directly may do that too."""
        return not self.stores_directly

    @property
    def stages_inputs(self) -> bool:
        """Whether TMA fetches the epilogue's whole inputs."""
        return False

    @property
    def staged_params(self) -> list[str]:
        """Of those inputs, if it does."""
        return [each.param for each in self.operands.epilogue.whole_inputs if self.stages_inputs]

    @property
    def reduced_block(self) -> tuple[int, int]:
        """The rows and columns that one warp reduces. A family with no epilogue need not say."""
        return self.result_tile

    @property
    def one_wave_stages(self) -> int | None:
        """If no block has a second tile."""
        return self.stages

    @property
    def most_joined_splits(self) -> int:
        """That a cluster can add up itself. The heuristic offers just this many."""
        return 1

    @property
    def can_rasterize_along_n(self) -> bool:
        """Then, if the grid `is_tall`, neighbouring blocks lie in one row."""
        return False

    def within_pairs(self) -> Self:
        """The same kernel, in clusters that any partition of a GPU can run."""
        if prod(self.cluster) > 2:
            raise UnsupportedError(
                f"cluster is {self.cluster}, which a partition of a GPU may have no room for. Use "
                "at most two blocks."
            )
        return replace(self, joined=min(self.joined, 2))

    def swizzle_rows(self, grid: TileGrid, target: Target) -> int:
        """The height of a group of the rasterisation order, in cluster tiles."""
        return min(_SWIZZLE_HEIGHT // (self.tile[0] * self.cluster[0]), grid[0])

    # Geometry.

    @property
    def can_split(self) -> bool:
        return (
            self.has_split_k and self.operands.groups is Groups.NONE and not self.operands.pingpong
        )

    @property
    def label(self) -> str:
        operands = self.operands
        layouts = "rc"[not operands.a_is_k_major] + "rc"[operands.b_is_k_major]
        tile, cluster = ("x".join(map(str, each)) for each in (self.tile, self.cluster))
        dtypes = dict.fromkeys((operands.dtype_a.name, operands.b_label))
        words = [*dtypes, operands.out_dtype.name, layouts, tile, cluster]
        if operands.scaling is not Scaling.NONE:
            words += [
                operands.scaling.name.lower(),
                "mx" if operands.is_mx else str(operands.column_group),
            ]
        words += [operands.precision] * (operands.precision != "accurate")
        words += ["interleaved"] * operands.interleaved + ["pingpong"] * operands.pingpong
        return "_".join(
            words
            + ["grouped"] * operands.grouped
            + ["gathering"] * operands.gathers
            + ["k_grouped"] * operands.groups_along_k
            + operands.epilogue.label
        )

    @property
    def operand_tile_bytes(self) -> int:
        (tile_m, tile_n, tile_k), operands = self.tile, self.operands
        return int((tile_m * operands.dtype_a.size + tile_n * operands.b_size) * tile_k)

    @cached_property
    def result_tile(self) -> tuple[int, int]:
        """Paired operands each take half of the MMAs' tile."""
        of_a, of_b = self.operands.tensor_counts
        return self.tile[0] // of_a, self.tile[1] // of_b

    def tile_grid(self, m: int, n: int) -> TileGrid:
        """A cluster tile is the part of the result that a cluster computes at one time."""
        (rows, columns), (down, across) = self.result_tile, self.cluster
        return ceil_div(m, rows * down), ceil_div(n, columns * across)

    def resident_clusters(self, target: Target) -> int:
        """At the most."""
        return max(1, target.sm_count // prod(self.cluster))

    def sure_clusters(self, target: Target) -> int:
        """That run at once on any such card. A cluster lies within one GPC, and those differ."""
        blocks = prod(self.cluster)
        usable = int(target.sm_count * (_SMS_IN_LARGE_CLUSTERS if blocks > 2 else 1))
        return max(1, usable // blocks)


def is_tall(down: Any, across: Any) -> Any:
    """Of counts of tiles, or arrays of those."""
    return (across < down) & (across < _MANY_TILES)


def with_stages(rooms: Mapping[Any, int], stages: int | None) -> list[Any]:
    """The kernels that have room for these stages, or else for two and then for enough."""
    return [
        replace(each, stages=stages or min(room, each.enough_stages))
        for each, room in rooms.items()
        if room >= (stages or 2)
    ]


def require_known_cluster(cluster: tuple[int, ...]) -> None:
    if cluster not in CLUSTERS:
        raise SpecError(f"cluster is {cluster}, which has no kernel. Use one of {CLUSTERS}.")
