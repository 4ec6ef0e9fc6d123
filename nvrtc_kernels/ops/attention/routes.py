"""Which kinds of kernel a spec's calls can reach, and what each needs to know of them."""

from contextlib import suppress
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING

from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import bounds, ceil_div, round_up
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention import choice
from nvrtc_kernels.ops.attention.arguments import MOST_DECODING_QUERIES
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.kernel import VALUE_WIDTHS, AttentionKernel, Operands
from nvrtc_kernels.ops.attention.modifiers import modifiers_of
from nvrtc_kernels.ops.attention.sources import LEAST_BOXED_PAGE
from nvrtc_kernels.ops.families import family_for
from nvrtc_kernels.ops.hopper import MMA_DEPTH_BYTES

if TYPE_CHECKING:
    from nvrtc_kernels.ops.attention.spec import AttentionSpec

# With less than about five waves of steps, planning and merging cost more than they save.
_WAVE_HEADS, _STEP_KEYS, _MOST_UNPLANNED_STEPS = 128, 128, 4


class Route(Enum):
    STAGED = "dense, with a bias that TMA loads"
    DENSE = "a tile is one head's, and takes all its keys"
    PLANNED = "heads share a tile, and keys are split"


def route_of(spec: "AttentionSpec", shape: choice.Shape, can_stage: bool) -> Route:
    steps = ceil_div(shape.heads, _WAVE_HEADS) * ceil_div(shape.seq_kv, _STEP_KEYS)
    is_decoding = shape.seq_q <= MOST_DECODING_QUERIES and steps > _MOST_UNPLANNED_STEPS
    if is_decoding or spec.packed or spec.page_size:
        return Route.PLANNED
    return Route.STAGED if spec.bias and can_stage else Route.DENSE


def routes(spec: "AttentionSpec") -> list[Route]:
    """All that its calls can take, which are those of its extremes."""
    batch, heads, seq_q, seq_kv = map(bounds, (spec.batch, spec.heads, spec.seq_q, spec.seq_kv))
    ends = (choice.Shape(batch[i] * heads[i], seq_q[1 - i], seq_kv[i]) for i in (0, 1))
    found = {route_of(spec, shape, can_stage) for shape in ends for can_stage in (True, False)}
    return [route for route in Route if route in found]


def menu(
    spec: "AttentionSpec", route: Route, config: AttentionConfig | None, target: Target
) -> tuple[AttentionKernel, ...]:
    """A config must suit the kernel of a long call. Any other that it does not suit ignores it."""
    family = family_for(config.family if config else None, target)
    usual = route_of(spec, choice.Shape(1, MOST_DECODING_QUERIES + 1, 1), can_stage=True)
    kernels = choice.menu(_fitting(_operands(spec, usual, family), target), config, target)
    if (operands := _fitting(_operands(spec, route, family), target)) == kernels[0].operands:
        return kernels
    if route is Route.PLANNED and not spec.bias:  # reading a bias directly takes more registers
        with suppress(SpecError):
            return choice.menu(operands, config, target)
    return choice.menu(operands, None, target)


def _fitting(operands: Operands, target: Target) -> Operands:
    """A staged bias needs a wide tile. If no such tile fits, the bias is read directly."""
    try:
        if operands.bias_is_staged:
            choice.menu(operands, None, target)
    except SpecError:
        return replace(operands, bias_is_staged=False)
    return operands


def _operands(spec: "AttentionSpec", route: Route, family: str) -> Operands:
    """Only a dense Hopper kernel multiplies in FP8: if q is FP8 too, and none is MXFP8."""
    (dtype, given_kv), out_dtype = spec._dtypes, parse_dtype(spec.out_dtype)
    is_planned, is_plain_fp8 = route is Route.PLANNED, given_kv in FP8 and not spec.mx
    is_portable = family == "portable"
    dtype = BF16 if spec.mx else FP16 if (is_planned or is_portable) and dtype in FP8 else dtype
    source = "paged" if spec.page_size else "boxed"
    has_small_pages = 0 < (spec.page_size or 0) < LEAST_BOXED_PAGE
    if is_portable or (is_planned and (is_plain_fp8 or has_small_pages)):
        source = "gathered"
    per_head = [name and parse_dtype(name) for name in (spec.alibi_slopes, spec.sinks)]
    return Operands(
        family,
        dtype,
        given_kv if dtype in FP8 or (is_planned and is_plain_fp8) else dtype,
        out_dtype,
        depth_qk=round_up(spec.head_dim, MMA_DEPTH_BYTES // dtype.size),
        width_v=min(width for width in VALUE_WIDTHS if width >= spec.head_dim_v),
        causal=spec.causal,
        window=spec.window,
        bias=spec.bias and parse_dtype(spec.bias),
        bias_is_staged=route is Route.STAGED and not is_portable,
        modifiers=modifiers_of(spec._formulas, spec.softcap, per_head, spec.mask_tensor),
        has_scales=out_dtype in FP8 or is_plain_fp8,
        promotes=dtype in FP8 and spec.precision == "accurate",
        is_planned=is_planned,
        is_paged=bool(spec.page_size),
        source=source,
    )
