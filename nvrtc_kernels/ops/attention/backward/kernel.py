"""The protocol that every family of backward kernels meets."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from nvrtc_kernels.core.dtypes import FP32, DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.params import ParamType
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.arch import sm80, sm90
from nvrtc_kernels.ops.attention.backward.problem import BackwardProblem
from nvrtc_kernels.ops.attention.functors import Functors
from nvrtc_kernels.ops.families import Family

_MOST_ACCUMULATORS = 128  # a thread's, for the outer tile's gradients
_WIDTHS = (32, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of a problem."""

    dtype: DType
    head_dim_qk: int  # these two are rounded up to what an MMA sums over
    head_dim_v: int
    functors: Functors
    bias: DType | None
    is_varlen: bool

    @property
    def width_qk(self) -> int:
        """Of the accumulators."""
        return min(size for size in _WIDTHS if size >= self.head_dim_qk)

    @property
    def width_v(self) -> int:
        return min(size for size in _WIDTHS if size >= self.head_dim_v)

    @property
    def fits_dk_and_dv(self) -> bool:
        """Whether one pass has the registers for both."""
        return self.width_qk + self.width_v <= 2 * _MOST_ACCUMULATORS

    @property
    def has_excess(self) -> bool:
        """Whether scores can be so large that the LSE loses its sum."""
        return bool(self.functors.scores)

    @property
    def stats_bytes(self) -> int:
        """For each query."""
        return (2 + self.has_excess) * FP32.size

    @property
    def warp_atom(self) -> str:
        return sm80.atom(self.dtype, self.dtype)

    @property
    def label(self) -> str:
        words = f"{self.dtype}_d{self.head_dim_qk}x{self.head_dim_v}", *self.functors.features
        return "_".join(words) + "_varlen" * self.is_varlen

    def row_bytes(self, columns: int) -> int:
        return round_up(columns * self.dtype.size, sm90.SLAB_ROW_BYTES)


@dataclass(frozen=True)
class BackwardKernel(Family):
    """One pass. It holds a tile of keys and walks the queries, unless it gives only dQ."""

    operands: Operands
    gives: str  # some of "qkv"
    tile: tuple[int, ...]  # queries by keys

    arch: ClassVar[str]  # names its template and its kernels
    outer_rows: ClassVar[int]
    inner_choices: ClassVar[Shape]  # the widest first
    operand_params: ClassVar[dict[str, ParamType]]
    is_persistent: ClassVar[bool] = False  # then its blocks claim their units from a counter

    @classmethod
    def can_fuse(cls, operands: Operands) -> bool:
        """Whether a pass over keys can also give dQ."""
        return False

    @classmethod
    def configure(cls, operands: Operands, gives: str, tile: Shape | None, target: Target) -> Self:
        """Refuses a tile that it cannot take, and chooses one if that is unset."""
        tiles = [(rows, cls.outer_rows) for rows in cls.inner_choices]
        tiles = [each[::-1] for each in tiles] if gives == "q" else tiles
        kernels = [cls.with_tile(operands, gives, each, target) for each in tiles]
        kernels = [each for each in kernels if each.fits(target)]
        if not tile:
            return next((each for each in kernels if each.is_usual(target)), kernels[-1])
        for kernel in kernels:
            if kernel.tile == tile:
                return kernel
        raise SpecError(
            f"tile is {tile}, which has no {cls.family} kernel at this head size. "
            f"Use {' or '.join(str(each.tile) for each in kernels)}."
        )

    @classmethod
    def with_tile(cls, operands: Operands, gives: str, tile: Shape, target: Target) -> Self:
        return cls(operands, gives, tile)

    @abstractmethod
    def fits(self, target: Target) -> bool: ...

    @abstractmethod
    def is_usual(self, target: Target) -> bool:
        """The widest tile that is usual is the default. Those that may spill registers are not."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def operand_arguments(self, operands: list[Tensor]) -> dict[str, Argument]:
        """Of q, do, k and v."""

    def add_scratch(self, program: Program, problem: BackwardProblem) -> dict[str, Argument]:
        """Adds the memory through which its blocks work together, and returns those arguments."""
        return {}

    @property
    def is_over_keys(self) -> bool:
        return self.gives != "q"

    @property
    def fuses_dq(self) -> bool:
        return self.is_over_keys and "q" in self.gives

    @property
    def needs_ds(self) -> bool:
        return self.gives != "v"

    @property
    def inner_rows(self) -> int:
        return self.tile[not self.is_over_keys]

    @property
    def held_registers(self) -> int:
        """For the gradients, S and dP."""
        of_scores = self.operands.width_qk + self.inner_rows if self.needs_ds else 0
        return (of_scores + self.operands.width_v * ("v" in self.gives) + self.inner_rows) // 2
