"""Turns an attention call into steps: one kernel, with what it needs before and after."""

from collections.abc import Sequence

from nvrtc_kernels.core.dtypes import INT32, DType
from nvrtc_kernels.core.expressions.binding import bind_input
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.formats import PER_TENSOR
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Argument, Program, Scalar, tma_can_write
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch.sm90 import slab_map
from nvrtc_kernels.ops.attention.expressions import Formulas
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel
from nvrtc_kernels.ops.attention.forward.launches import Launch
from nvrtc_kernels.ops.attention.forward.loads import load_arguments
from nvrtc_kernels.ops.attention.forward.variant import variant
from nvrtc_kernels.ops.attention.options import LENGTHS, OPEN_SIDE
from nvrtc_kernels.ops.attention.params import STORED_COLUMNS, functor_arguments, sequence_arguments
from nvrtc_kernels.ops.attention.passes import block_sparse, split_kv, transpose_v
from nvrtc_kernels.ops.attention.problem import SCALED, Problem
from nvrtc_kernels.ops.attention.tiling import Tiling
from nvrtc_kernels.ops.copy.lowering import add_copy, copy_variant
from nvrtc_kernels.ops.quantize.lowering import dequantize_variant

_SECTION_BYTES = 24 * 2**20  # of keys and values: half of L2, each part of which caches its own
_LEAST_SECTION_WAVES = 3  # with fewer, the longest tile outlasts the rest of its section


def helpers(kernel: AttentionKernel, dtype: DType, dtype_kv: DType) -> list[Variant]:
    """The other kernels that a call may need, given the dtypes of its q and its k."""
    operands = kernel.operands
    variants = [block_sparse.lists_variant(kernel.list_builder)] if kernel.list_builder else []
    if operands.is_split_kv:
        variants += [split_kv.plan_variant(False), split_kv.plan_variant(kernel.chains_splits)]
        variants.append(split_kv.combine_variant(operands.out_dtype, kernel.chains_splits))
    if operands.is_fp8:
        variants.append(transpose_v.VARIANT)
    for given, taken in ((dtype, operands.dtype), (dtype_kv, operands.stored)):
        make = copy_variant if given is taken else dequantize_variant
        variants.append(make(given, taken))
    return [*variants, copy_variant(operands.out_dtype, operands.out_dtype)]


def lower(
    problem: Problem, formulas: Formulas, launches: Sequence[Launch], target: Target
) -> Program:
    program, views = Program(), problem.views
    out, lse, amax = views["out"], views.get("stats"), views.get("amax")
    if amax:
        program.add_memset(amax)
    if out.size == 0:
        return program
    o, columns = out, round_up(problem.head_dim_v, STORED_COLUMNS)
    if not tma_can_write(out) or columns != problem.head_dim_v:
        o = program.add_scratch("result", out.dtype, (*out.shape[:3], columns))
    arguments: dict[str, Argument] = {
        "o": o,
        "o_strides": o.broadcast_to(o.shape).strides[:3],
        "lse": lse,
        "lse_strides": lse and lse.strides[:3],
        "amax": amax,
        "scale": Scalar("scale", default=problem.head_dim**-0.5),
        "batch": problem.batch,
        "heads": problem.heads,
        "head_dim_v": columns,
        "heads_per_k": problem.heads // problem.heads_k,
        "heads_per_v": problem.heads // problem.heads_v,
        **sequence_arguments(problem),
        **_head_scales(problem),
    }
    for launch in launches:
        with program.temporaries():
            _add_launch(program, formulas, launch, target, arguments)
    if o is not out:
        add_copy(program, o.with_axes(out.shape, o.strides), out)
    return program


def _add_launch(
    program: Program,
    formulas: Formulas,
    launch: Launch,
    target: Target,
    shared: dict[str, Argument],
) -> None:
    kernel, rule, tiling, splits = launch
    operands, problem = kernel.operands, tiling.problem
    arguments = shared | _bias(problem, kernel)
    arguments |= functor_arguments(operands.functors, formulas, problem)
    arguments["right"] = 0 if operands.causal else Scalar("right", default=OPEN_SIDE)
    blocks = resident = target.sm_count * kernel.blocks_per_sm
    if splits:
        arguments |= split_kv.without_plan(tiling, rule)
        arguments |= load_arguments(program, kernel, tiling, rule.is_invariant)
        grid = splits, tiling.groups, tiling.sequences
        program.add_kernel(variant(kernel), grid, arguments, cluster=(splits, 1, 1))
        return
    if operands.is_split_kv:
        arguments["combine_steps"] = kernel.combine_steps
        schedule = split_kv.add_plan(program, tiling, rule, resident, arguments)
    else:
        blocks = min(problem.heads * tiling.most_tiles, resident)
        schedule = _dense_schedule(program, tiling, kernel, resident)
    arguments |= schedule | load_arguments(program, kernel, tiling, rule.is_invariant)
    if kernel.list_builder:
        arguments |= block_sparse.add_lists(program, kernel.list_builder, tiling, arguments)
    program.add_kernel(variant(kernel), blocks, arguments)
    if operands.is_split_kv:
        split_kv.add_combine(program, operands.out_dtype, rule, target, arguments)


def _bias(problem: Problem, kernel: AttentionKernel) -> dict[str, Argument]:
    if problem.bias and kernel.staged:
        return {"staged": slab_map(problem.bias, kernel.tile[:1]) if problem.seq_kv else None}
    return bind_input("bias", problem.bias) if problem.bias else {}


def _head_scales(problem: Problem) -> dict[str, Argument]:
    grids = (problem.scales.get(name) for name in SCALED)
    views = [grid.view if grid and grid.format is PER_TENSOR else None for grid in grids]
    return {
        **{f"{name}_scales": view for name, view in zip(SCALED, views, strict=True)},
        "scale_batch_strides": tuple(view.byte_strides[0] if view else 0 for view in views),
        "scale_head_strides": tuple(view.byte_strides[1] if view else 0 for view in views),
        "scale_bytes": tuple(view.dtype.size if view else 0 for view in views),
    }


def _dense_schedule(
    program: Program, tiling: Tiling, kernel: AttentionKernel, resident: int
) -> dict[str, Argument]:
    """The GPU holds `resident` of the kernel's blocks."""
    problem, operands, claimed = tiling.problem, kernel.operands, None
    tiles = problem.heads * tiling.most_tiles
    is_masked = operands.causal or operands.window or operands.functors.user_mask is not None
    uneven = is_masked or any(name in problem.tensors for name in LENGTHS)
    if uneven and tiles > resident:
        claimed = program.add_scratch("claimed", INT32, (1,))
        program.add_memset(claimed)

    # Heads that share a whole bias should run together, so that it is read from memory once.
    bias = problem.bias
    batch_is_inner = bias is not None and bias.strides[0] == 0 and all(bias.strides[1:])
    sharers = 1 if batch_is_inner else problem.heads // max(problem.heads_k, problem.heads_v)
    head_bytes = problem.seq_kv * (problem.head_dim + problem.head_dim_v) * operands.dtype.size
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
