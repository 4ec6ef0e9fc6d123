"""Turns an attention call into steps: one kernel, with what it needs before and after."""

from nvrtc_kernels.core.dtypes import INT32, DType
from nvrtc_kernels.core.expressions.binding import bind_input
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import (
    Argument,
    MemsetStep,
    Program,
    Scalar,
    step_from,
    tma_can_read,
    tma_can_write,
)
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention import planning
from nvrtc_kernels.ops.attention.arguments import LENGTHS
from nvrtc_kernels.ops.attention.kernel import AttentionKernel, variant
from nvrtc_kernels.ops.attention.key_lists import add_key_lists, lister_variant
from nvrtc_kernels.ops.attention.lengths import sequence_arguments
from nvrtc_kernels.ops.attention.modifiers import Formulas, modifier_arguments
from nvrtc_kernels.ops.attention.operands import SCALED, Problem, Scales, as_batches
from nvrtc_kernels.ops.attention.sources import source_arguments, tensor_map
from nvrtc_kernels.ops.attention.values import TRANSPOSE_VARIANT
from nvrtc_kernels.ops.copy.lowering import add_copy, copy_variant
from nvrtc_kernels.ops.quantize.lowering import dequantize_variant

_SECTION_BYTES = 24 * 2**20  # of keys and values: half of L2, each part of which caches its own
_LEAST_SECTION_WAVES = 3  # with fewer, the longest tile outlasts the rest of its section


def bias_can_be_staged(tensors: Tensors, problem: Problem) -> bool:
    """Any other bias is read element by element, because a copy of it would be Sq x Skv."""
    return "bias" in tensors and tma_can_read(tensors["bias"].broadcast_to(problem.score_shape))


def helpers(kernel: AttentionKernel, dtype: DType, dtype_kv: DType) -> list[Variant]:
    """The other kernels that a call may need, given the dtypes of its q and its k."""
    operands = kernel.operands
    variants = [lister_variant(kernel.lister)] if kernel.lister else []
    if operands.is_planned:
        variants += [planning.PLANNER_VARIANT, planning.merger_variant(operands.out_dtype)]
    if operands.is_fp8:
        variants.append(TRANSPOSE_VARIANT)
    for given, taken in ((dtype, operands.dtype), (dtype_kv, operands.stored)):
        variants.append(
            copy_variant(taken, taken) if given is taken else dequantize_variant(given, taken)
        )
    return [*variants, copy_variant(operands.out_dtype, operands.out_dtype)]


def lower(
    tensors: Tensors,
    problem: Problem,
    scales: Scales,
    formulas: Formulas,
    kernel: AttentionKernel,
    split_kv: int | None,
    target: Target,
) -> Program:
    program, operands, tensors = Program(), kernel.operands, as_batches(tensors)
    out, stats, amax = tensors["out"], tensors.get("stats"), tensors.get("amax")
    if amax:
        program.steps.append(MemsetStep(amax.buffer, amax.dtype.size))
    if out.size == 0:
        return program
    group = planning.group_size(problem, scales) if operands.is_planned else 1
    tiling = planning.Tiling(problem, kernel.tile[0], group)
    o = out if tma_can_write(out) else program.add_scratch("result", out.dtype, out.shape)
    arguments: dict[str, Argument] = {
        "o": o,
        "o_strides": o.broadcast_to(o.shape).strides[:3],
        "stats": stats,
        "stats_strides": stats and stats.strides[:3],
        "amax": amax,
        "scale": Scalar("scale", default=problem.head_dim**-0.5),
        "right": Scalar("right"),
        **{name: getattr(problem, name) for name in ("batch", "heads", "head_dim_v")},
        "heads_per_k": problem.heads // problem.heads_k,
        "heads_per_v": problem.heads // problem.heads_v,
        **sequence_arguments(tensors, problem),
        **_head_scales(scales),
        **_bias(tensors, problem, kernel),
        **modifier_arguments(operands.modifiers, formulas, tensors, problem.score_shape),
    }
    resident = target.sm_count * kernel.blocks_per_sm
    if operands.is_planned:
        blocks = resident
        arguments |= planning.add_planner(
            program, tensors, tiling, kernel.tile[1], split_kv, operands.causal, blocks, arguments
        )
    else:
        blocks = min(problem.heads * tiling.most_tiles, resident)
        arguments |= _schedule(program, tensors, tiling, kernel, resident)
    arguments |= source_arguments(program, tensors, scales, kernel, tiling)
    if kernel.lister:
        arguments |= add_key_lists(program, kernel.lister, tensors, tiling, arguments)
    program.steps.append(step_from(variant(kernel), blocks, arguments))
    if operands.is_planned:
        planning.add_merger(program, out.dtype, target, arguments)
    if o is not out:
        add_copy(program, o, out)
    return program


def _bias(tensors: Tensors, problem: Problem, kernel: AttentionKernel) -> dict[str, Argument]:
    if "bias" not in tensors:
        return {}
    bias = tensors["bias"].broadcast_to(problem.score_shape)
    if kernel.staged:
        return {"staged": tensor_map(bias, kernel.tile[:1]) if problem.seq_kv else None}
    return bind_input("bias", bias)


def _head_scales(scales: Scales) -> dict[str, Argument]:
    grids = (scales.grids.get(name) for name in SCALED)
    views = [grid.view if grid and grid.scheme == "tensor" else None for grid in grids]
    return {
        **{f"{name}_scales": view for name, view in zip(SCALED, views, strict=True)},
        "scale_batch_strides": tuple(view.byte_strides[0] if view else 0 for view in views),
        "scale_head_strides": tuple(view.byte_strides[1] if view else 0 for view in views),
        "scale_bytes": tuple(view.dtype.size if view else 0 for view in views),
    }


def _schedule(
    program: Program,
    tensors: Tensors,
    tiling: planning.Tiling,
    kernel: AttentionKernel,
    resident: int,
) -> dict[str, Argument]:
    """For a dense kernel, of which the GPU holds `resident` blocks."""
    problem, claimed = tiling.problem, None
    tiles = problem.heads * tiling.most_tiles
    uneven = kernel.operands.causal or kernel.operands.window or any(n in tensors for n in LENGTHS)
    uneven |= kernel.lister is not None
    if uneven and tiles > resident:
        claimed = program.add_scratch("claimed", INT32, (1,))
        program.steps.append(MemsetStep(claimed.buffer, INT32.size))

    # Heads that share a whole bias should run together, so that it is read from memory once.
    bias = tensors["bias"].broadcast_to(problem.score_shape) if "bias" in tensors else None
    batch_is_inner = bias is not None and bias.strides[0] == 0 and all(bias.strides[1:])
    sharers = 1 if batch_is_inner else problem.heads // max(problem.heads_k, problem.heads_v)
    head_bytes = (
        problem.seq_kv * (problem.head_dim + problem.head_dim_v) * kernel.operands.dtype.size
    )
    heads = problem.batch * problem.heads
    query_tiles = tiles // heads
    # If tiles are all alike, only a shared bias gains by taking several heads together.
    section = sharers * (_SECTION_BYTES // max(head_bytes, 1)) if uneven or bias else 1
    if uneven:
        section = max(section, ceil_div(_LEAST_SECTION_WAVES * resident, query_tiles))
    section = min(round_up(max(section, 1), sharers), heads)
    return {
        "claimed": claimed,
        "tiles": tiles,
        "query_tiles": query_tiles,
        "section_heads": section,
        "odd_heads": heads % section,
        "batch_is_inner": batch_is_inner,
    }
