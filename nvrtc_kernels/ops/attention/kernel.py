"""What the attention kernels of both families have in common, their parameters included."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import (
    FLOAT,
    INT,
    LONG,
    TENSOR_MAP,
    UINT,
    Params,
    declare_params,
    pointer_to,
)
from nvrtc_kernels.ops import hopper
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.functors import Functors, functors
from nvrtc_kernels.ops.attention.key_lists import LIST_PARAMS, Lister
from nvrtc_kernels.ops.attention.lengths import SEQUENCE_PARAMS
from nvrtc_kernels.ops.attention.modifiers import Modifiers
from nvrtc_kernels.ops.attention.operands import SCALED
from nvrtc_kernels.ops.attention.planning import (
    PART_PARAMS,
    PLAN_PARAMS,
    READ_AHEAD_PARAMS,
    ROW_PARAMS,
    result_params,
)
from nvrtc_kernels.ops.attention.sources import source_params

VALUE_WIDTHS = (32, 64, 96, 128, 192, 256)
WORK_BYTES = 96

_DENSE_PARAMS = {
    **dict.fromkeys(("batch", "heads", "tiles", "query_tiles"), UINT),
    **dict.fromkeys(("section_heads", "odd_heads", "batch_is_inner"), UINT),
    "claimed": pointer_to("unsigned"),
}


@dataclass(frozen=True)
class Operands:
    """What a kernel needs to know of a problem."""

    family: str
    dtype: DType
    stored: DType  # of K and V in global memory
    out_dtype: DType
    depth_qk: int  # the head sizes, rounded up to what an MMA takes
    width_v: int
    causal: bool
    window: bool
    bias: DType | None
    bias_is_staged: bool  # by TMA; if not, each element is read where it lies
    modifiers: Modifiers
    has_scales: bool = False  # for each head
    promotes: bool = False
    is_planned: bool = False
    is_paged: bool = False
    source: str = "boxed"

    @property
    def is_fp8(self) -> bool:
        return self.dtype.size == 1

    @property
    def dtype_kv(self) -> DType:
        """As the MMAs take them."""
        return self.stored if self.is_fp8 else self.dtype


@dataclass(frozen=True)
class AttentionKernel(ABC):
    operands: Operands
    tile: tuple[int, ...]
    stages: int

    @property
    def config(self) -> AttentionConfig:
        return AttentionConfig(family=self.operands.family, tile=self.tile, stages=self.stages)

    @property
    def functors(self) -> Functors:
        problem = self.operands
        bias = problem.bias, problem.bias_is_staged
        return functors(problem.causal, problem.window, *bias, problem.modifiers)

    @property
    def lister(self) -> Lister | None:
        """The kernel that must run first, under a mask of the user's."""
        problem = self.operands
        mask = problem.modifiers.only_mask
        lister = Lister(self.tile, problem.causal, problem.window, mask, problem.is_planned)
        return lister if mask.mask else None

    @property
    def scheduler(self) -> str:
        return "planned" if self.operands.is_planned else "dense"

    @property
    def reads_keys_once(self) -> bool:
        """As in decoding. Then they should not push anything else out of L2."""
        return self.operands.is_planned and self.strips == 1

    @property
    def staged(self) -> DType | None:
        return self.operands.bias if self.operands.bias_is_staged else None

    @property
    def strips(self) -> int:
        return self.tile[0] // hopper.MMA_ROWS

    @property
    def blocks_per_sm(self) -> int:
        return 1

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def may_spill(self) -> bool:
        """Found by compiling: such a kernel can be asked for, but is never a default."""

    def require_room(self, fits_registers: bool, stages: int | None, most: int) -> None:
        tile = self.tile
        if not fits_registers or most < 2:
            full = "shared memory" if fits_registers else "registers"
            raise SpecError(
                f"tile is {tile}, too large for the {full} at this head size. Shrink it."
            )
        if stages and stages > most:
            raise SpecError(
                f"stages is {stages}, too many for shared memory with tile {tile}. "
                f"Use at most {most}."
            )

    def _row_bytes(self, columns: int) -> int:
        return round_up(columns * self.operands.dtype.size, hopper.SLAB_ROW_BYTES)


@cache
def variant(kernel: AttentionKernel) -> Variant:
    operands = kernel.operands
    features = {
        "causal": operands.causal,
        "window": operands.window,
        f"bias_{operands.bias}": operands.bias,
        "direct": operands.bias and not operands.bias_is_staged,
        "planned": operands.is_planned,
        "paged": operands.is_paged,
        "gathered": operands.source == "gathered" and operands.family == "hopper",
        "scaled": operands.has_scales,
        "fast": (fast := operands.is_fp8 and not operands.promotes),
    }
    dtypes = "_".join(dict.fromkeys((operands.dtype.name, operands.stored.name)))
    words = [
        "nk_attention" + "_portable" * (operands.family == "portable"),
        f"{dtypes}_{operands.out_dtype}_d{operands.depth_qk}x{operands.width_v}",
        *(name for name, present in features.items() if present),
        *operands.modifiers.label,
        "{}x{}_s{}".format(*kernel.tile, kernel.stages),
    ]
    return Variant(
        name="_".join(words),
        template=f"attention_{operands.family}.cu.jinja",
        traits=kernel,
        params=_params(operands),
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        build_seconds=0.1 + (kernel.tile[1] + operands.width_v) / 240,
        family=operands.family,
        sums="fast" if fast else "accurate",
        blocks_per_sm=kernel.blocks_per_sm,
    )


def _params(operands: Operands) -> Params:
    bias = {}
    if operands.bias_is_staged:
        bias["staged"] = TENSOR_MAP
    elif operands.bias:
        bias["bias"] = pointer_to(f"const {operands.bias.cpp}")
        bias |= {"bias_shape": INT.array(4), "bias_strides": LONG.array(4)}
    scales = {}
    if operands.has_scales:
        scales = {f"{name}_scales": pointer_to("const char") for name in SCALED}
        scales |= dict.fromkeys(("scale_batch_strides", "scale_head_strides"), LONG.array(4))
        scales["scale_bytes"] = INT.array(4)
    planned = PLAN_PARAMS | PART_PARAMS | ROW_PARAMS | READ_AHEAD_PARAMS
    scheduling = planned if operands.is_planned else _DENSE_PARAMS
    return declare_params(
        **source_params(operands),
        **bias,
        **scales,
        **result_params(operands.out_dtype),
        **SEQUENCE_PARAMS,
        scale=FLOAT,
        right=INT,
        **dict.fromkeys(("heads_per_k", "heads_per_v"), UINT),
        **scheduling,
        **operands.modifiers.params,
        **(LIST_PARAMS if operands.modifiers.mask else {}),
    )
