"""A path is how a GEMM's operands reach a kernel: which way round, in what dtype and scaled how."""

from dataclasses import dataclass, replace
from enum import Enum

from nvrtc_kernels.core.dtypes import FP8, DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.ops.arch.sm90 import SLAB_ROW_BYTES
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.epilogue import Epilogue
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.shapes import Groups
from nvrtc_kernels.ops.weights.layout import Layout


class Scaling(Enum):
    """When the accumulators meet the operands' scales."""

    NONE = "None"
    EACH_TILE = "EachTile"
    EACH_STEP = "EachStep"


class SwapAB(Enum):
    """An MMA's M is at least 64, but its N is fine-grained. So few rows fit better as N."""

    NO = "no"
    SKINNY = "B is a few rows of the caller's a, and the epilogue is compiled transposed"
    AT_LAUNCH = "A and B change places once more, and c and d are transposed in shared memory"


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of its problem. If it is transposed, its A is the caller's b."""

    dtype_a: DType
    dtype_b: DType
    a_is_k_major: bool
    b_is_k_major: bool
    epilogue: Epilogue
    scaling: Scaling = Scaling.NONE
    column_group: int = 64  # columns of B that share a scale
    precision: str = "accurate"
    groups: Groups = Groups.NONE
    swap_ab: SwapAB = SwapAB.NO
    interleaved: bool = False  # B is one tensor, in which the columns of a pair alternate
    pingpong: bool = False  # two warpgroups take tiles in turn
    packed: Layout | None = None  # of B, whose dtype is then that of its bytes
    is_mx: bool = False  # B has four e8m0 scales for each step
    gathers: bool = False  # the rows of A are picked from a matrix by index

    @property
    def out_dtype(self) -> DType:
        return self.epilogue.out_dtype

    @property
    def is_skinny(self) -> bool:
        return self.swap_ab is SwapAB.SKINNY

    @property
    def swaps_at_launch(self) -> bool:
        return self.swap_ab is SwapAB.AT_LAUNCH

    @property
    def converts(self) -> bool:
        """B has 8 bits or fewer, and becomes A's dtype as it is loaded."""
        return self.dtype_b.bits < self.dtype_a.bits

    @property
    def b_label(self) -> str:
        return self.packed.label if self.packed else self.dtype_b.name

    @property
    def b_size(self) -> float:
        """In bytes, with its share of any packed scales."""
        return self.packed.weight_bytes if self.packed else self.dtype_b.size

    @property
    def is_fp8(self) -> bool:
        return self.dtype_a in FP8

    @property
    def fast(self) -> bool:
        return self.precision == "fast"

    @property
    def promotes(self) -> bool:
        return self.is_fp8 and not self.fast

    @property
    def is_full_precision(self) -> bool:
        """fp64, or fp32 with all its bits."""
        return self.dtype_a.bits >= 32 and self.precision != "tf32"

    @property
    def scheduler(self) -> str:
        return "group" if self.grouped else "k_group" if self.groups_along_k else "batch"

    @property
    def grouped(self) -> bool:
        return self.groups is Groups.ALONG_M

    @property
    def groups_along_k(self) -> bool:
        return self.groups is Groups.ALONG_K

    @property
    def step_depth(self) -> int:
        """The K of one swizzled row of A."""
        return 8 * SLAB_ROW_BYTES // self.dtype_a.bits

    @property
    def tensor_counts(self) -> tuple[int, int]:
        """How many of the caller's tensors a tile of A, and of B, comes from."""
        weights = 1 + self.epilogue.paired
        return (weights, 1) if self.epilogue.transposed else (1, weights)

    @property
    def is_transposed(self) -> bool:
        """Whether the kernel's rows are the result's columns."""
        return self.epilogue.transposed != self.swaps_at_launch


def direct_path(spec: GemmFields, transposed: bool) -> Operands:
    """Any operand that must be dequantised, is so ahead of the kernel."""
    order = -1 if transposed else 1
    dtype_a, dtype_b = [spec._converts_to or dtype for dtype in spec._dtypes[:2]][::order]
    majors = [spec.layout_a == "row", spec.layout_b == "col"][::order]
    if dtype_a.bits == 8 or spec.precision == "tf32":
        majors = [True, True]  # their MMA takes no other layout, so any other is copied
    majors[0] |= spec._is_grouped  # TMA could not start a column of a at any group's first row
    if spec._groups is Groups.ALONG_K:  # likewise
        majors = [False, False]
    formats = spec._formats[:2][::order] if dtype_a in FP8 else [None, None]
    scaling = Scaling.EACH_TILE if any(formats) else Scaling.NONE
    return Operands(
        dtype_a,
        dtype_b,
        majors[0],
        majors[1],
        replace(spec._epilogue, transposed=transposed),
        scaling=Scaling.EACH_STEP if any(x and x.is_blocked for x in formats) else scaling,
        column_group=1 if formats[1] and 1 in formats[1].block else 64,
        precision=spec.precision,
        groups=spec._groups,
        gathers=spec._gathers,
    )


def require_path(
    spec: GemmFields,
    config: GemmConfig,
    can_convert: bool = False,
    can_swap: bool = False,
    can_pingpong: bool = False,
) -> None:
    """Refuses a config that asks for a path which the family lacks for this spec."""
    is_on_load = config.dequantize == "on_load"
    if config.dequantize and not (can_convert if is_on_load else spec._converts_to):
        raise SpecError(
            f"dequantize is {config.dequantize!r}. Leave it out: 'ahead' is for MXFP8 operands "
            "and for weights that are narrower than a, and 'on_load' for such a b that is "
            "column-major, outside the collective family."
        )
    if config.turned and not can_swap:
        raise SpecError(
            "turned is True. Leave it out: swap-AB is for a 16-bit x @ w.T with a 16-bit result, "
            "and no epilogue, groups or tile of 16 or 32 rows, in the hopper family."
        )
    if config.pingpong and not can_pingpong:
        raise SpecError(
            "pingpong is True. Leave it out: it is for 16-bit operands with no groups, split-K, "
            "fp64 result, swap-AB or tile of 16 or 32 rows, in the hopper family."
        )
