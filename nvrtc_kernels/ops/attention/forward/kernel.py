"""The protocol that every family of forward attention kernels meets."""

from abc import abstractmethod
from dataclasses import dataclass
from enum import Enum
from math import ceil
from typing import ClassVar, Self

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.params import ParamType
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.functors import Functors
from nvrtc_kernels.ops.attention.passes.block_sparse import ListBuilder
from nvrtc_kernels.ops.attention.tiling import Tiling
from nvrtc_kernels.ops.families import Family

WORK_BYTES = 96


class Path(Enum):
    STAGED_BIAS = "dense, with a bias that TMA loads; otherwise each element is read where it lies"
    DENSE = "a tile is one head's, and takes all its keys"
    SPLIT_KV = "heads share a tile, and keys are split"
    MISALIGNED_POOL = "split-KV, on pages that TMA cannot read"
    DECODE = "heads share a tile, whose rows are so few that its warps divide the keys"


class KvLoad(Enum):
    """How a tile of K or V reaches shared memory."""

    TMA = "Tma"
    PAGED_TMA = "PagedTma"
    CP_ASYNC = "CpAsync"


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of a problem."""

    path: Path  # one of the first three
    dtype: DType
    stored: DType  # of K and V in global memory
    out_dtype: DType
    head_dim_qk: int  # these two are rounded up to what an MMA takes
    head_dim_v: int
    functors: Functors
    bias: DType | None
    has_scales: bool  # for each head
    promotes: bool
    is_paged: bool
    is_latent: bool
    kv_load: KvLoad
    is_invariant: bool  # to the batch, where that changes the code

    @property
    def causal(self) -> bool:
        return "causal" in self.functors.features

    @property
    def window(self) -> bool:
        return "window" in self.functors.features

    @property
    def is_split_kv(self) -> bool:
        return self.path is Path.SPLIT_KV

    @property
    def is_fp8(self) -> bool:
        return self.dtype.bits == 8

    @property
    def dtype_kv(self) -> DType:
        """As the MMAs take them."""
        return self.stored if self.is_fp8 else self.dtype


@dataclass(frozen=True)
class AttentionKernel(Family):
    """One kernel. Its template reads its attributes."""

    operands: Operands
    tile: tuple[int, ...]
    stages: int

    arch: ClassVar[str]  # names its template and its kernels
    has_tma: ClassVar[bool] = False
    has_fp8_mma: ClassVar[bool] = False
    combine_steps: ClassVar[int] = 2  # what the planner counts for splitting at all
    is_decode: ClassVar[bool] = False
    query_params: ClassVar[dict[str, ParamType]]  # one of which is "q"
    least_default_stages: ClassVar[int] = 0

    # Which kernels there are.

    @classmethod
    def leaves_decoding(cls, operands: Operands) -> bool:
        """Whether the decode kernel is faster than its own, on few rows."""
        return True

    @classmethod
    @abstractmethod
    def for_wide_heads(cls) -> "type[AttentionKernel]":
        """The family's kernels for heads over 256."""

    @classmethod
    @abstractmethod
    def default_tiles(cls, operands: Operands) -> dict[int, tuple[int, ...]]:
        """For each number of queries, the numbers of keys to try. The first that fits is a default,
        unless a later one lets more blocks share an SM."""

    @classmethod
    @abstractmethod
    def configure(
        cls, operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
    ) -> Self:
        """Refuses what the kernel cannot do, and chooses `stages` if that is unset."""

    @property
    @abstractmethod
    def may_spill(self) -> bool:
        """Found by compiling: such a kernel can be asked for, but is never a default."""

    # What one costs, and how it is launched.

    @property
    @abstractmethod
    def speed(self) -> float:
        """Its rate of scores, beside the others of its family."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    def blocks_per_sm(self) -> int:
        return 1

    def busiest_tiles(self, waves: float) -> int:
        """The most that one SM gets, if it gets so many on average."""
        return ceil(waves)

    @abstractmethod
    def query_arguments(self, q: Tensor, tiling: Tiling) -> dict[str, Argument]: ...

    # Geometry.

    @property
    def config(self) -> AttentionConfig:
        return AttentionConfig(family=self.family, tile=self.tile, stages=self.stages)

    @property
    def list_builder(self) -> ListBuilder | None:
        """The kernel that must run first, under a mask of the user's."""
        functors = self.operands.functors
        builder = ListBuilder(self.tile, functors.only_mask, self.operands.is_split_kv)
        return builder if functors.user_mask else None

    @property
    def reads_keys_once(self) -> bool:
        """As in decoding. Then they should not push anything else out of L2."""
        return self.operands.is_split_kv and self.strips == 1

    @property
    def prefetches_kv(self) -> bool:
        """Into L2, while it waits for the planner."""
        return False

    @property
    def chains_splits(self) -> bool:
        """Whether one block can add up a tile's splits, and so spare their partial results."""
        return False

    @property
    def staged(self) -> DType | None:
        return self.operands.bias if self.operands.path is Path.STAGED_BIAS else None

    @property
    def strips(self) -> int:
        return self.tile[0] // sm90.MMA_ROWS

    @classmethod
    def require_tile(cls, tile: Shape, queries: Shape, keys: Shape) -> None:
        if tile[0] not in queries or tile[1] not in keys:
            raise SpecError(
                f"tile is {tile}, which has no {cls.family} kernel. Use queries in {queries}, and "
                f"a multiple of {keys[1] - keys[0]} keys from {keys[0]} to {keys[-1]}."
            )

    def require_room(self, fits_registers: bool, stages: int | None, most: int) -> None:
        tile, full = self.tile, "shared memory" if fits_registers else "registers"
        if not fits_registers or most < 2:
            raise SpecError(f"tile is {tile}, too large for {full} at this head size. Shrink it.")
        if stages and stages > most:
            raise SpecError(
                f"stages is {stages}, too many for shared memory with tile {tile}. "
                f"Use at most {most}."
            )

    def _row_bytes(self, columns: int) -> int:
        return round_up(columns * self.operands.dtype.size, sm90.SLAB_ROW_BYTES)
