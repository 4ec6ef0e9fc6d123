"""Turns an attention call into steps: one kernel, with copies and conversions round it."""

from nvrtc_kernels.core.dtypes import INT32
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.program import (
    Argument,
    KernelStep,
    MemsetStep,
    Program,
    Scalar,
    TensorMap,
    tma_can_read,
    tma_can_write,
)
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention import hopper
from nvrtc_kernels.ops.attention.arguments import LENGTHS
from nvrtc_kernels.ops.attention.key_lists import add_key_lists
from nvrtc_kernels.ops.attention.lengths import sequence_arguments
from nvrtc_kernels.ops.attention.modifiers import Formulas, modifier_arguments
from nvrtc_kernels.ops.attention.operands import SCALED, Problem, Scales
from nvrtc_kernels.ops.attention.values import add_transposed_values
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack
from nvrtc_kernels.ops.hopper import MMA_ROWS, SLAB_ROW_BYTES
from nvrtc_kernels.ops.quantize.grid import ScaleGrid
from nvrtc_kernels.ops.quantize.lowering import add_dequantized

_SECTION_BYTES = 24 * 2**20  # of keys and values: half of L2, each part of which caches its own
_LEAST_SECTION_WAVES = 3  # with fewer, the longest tile outlasts the rest of its section


def bias_can_be_staged(tensors: Tensors, problem: Problem) -> bool:
    """Any other bias is read element by element, because a copy of it would be Sq x Skv."""
    return "bias" in tensors and tma_can_read(tensors["bias"].broadcast_to(problem.score_shape))


def lower(
    tensors: Tensors,
    problem: Problem,
    scales: Scales,
    formulas: Formulas,
    kernel: hopper.HopperAttention,
    target: Target,
) -> Program:
    program = Program()
    out, amax = tensors["out"], tensors.get("amax")
    if amax:
        program.steps.append(MemsetStep(amax.buffer, amax.dtype.size))
    if out.size == 0:
        return program
    queries = kernel.tile[0]
    bias = tensors["bias"].broadcast_to(problem.score_shape) if "bias" in tensors else None
    arguments = sequence_arguments(tensors, problem)
    arguments |= _schedule(program, tensors, problem, kernel, target)
    for name in "qkv":
        blocks = scales.grids.get(name) if scales.mx else None
        arguments[name] = (
            _operand_map(program, tensors, name, blocks, problem, kernel)
            if problem.seq_kv
            else None
        )
    if kernel.operands.has_scales:
        arguments |= _head_scales(scales)
    if bias and kernel.staged:
        arguments["staged"] = _tensor_map(program, bias, queries) if problem.seq_kv else None
    elif bias:
        arguments |= {"bias": bias, "bias_shape": bias.shape, "bias_strides": bias.strides}

    o = out if tma_can_write(out) else program.add_scratch("result", out.dtype, out.shape)
    stats = tensors.get("stats")
    arguments |= {
        "o": o,
        "o_strides": o.strides[:3],
        "stats": stats,
        "stats_strides": stats and stats.strides[:3],
        "scale": Scalar("scale", default=problem.head_dim**-0.5),
        "right": Scalar("right"),
        "amax": amax,
        **{name: getattr(problem, name) for name in ("batch", "heads", "head_dim_v")},
        "heads_per_k": problem.heads // problem.heads_k,
        "heads_per_v": problem.heads // problem.heads_v,
    }
    arguments |= modifier_arguments(
        kernel.operands.modifiers, formulas, tensors, problem.score_shape
    )
    if kernel.lister:
        arguments |= add_key_lists(program, kernel.lister, tensors, problem, arguments)
    grid = min(_tiles(problem, kernel), target.sm_count)
    program.steps.append(KernelStep(hopper.variant(kernel), grid, arguments))
    if o is not out:
        add_copy(program, o, out)
    return program


def _operand_map(
    program: Program,
    tensors: Tensors,
    name: str,
    blocks: ScaleGrid | None,
    problem: Problem,
    kernel: hopper.HopperAttention,
) -> TensorMap:
    tensor, operands, keys = tensors[name], kernel.operands, kernel.tile[1]
    if not operands.is_fp8 and tensor.dtype is not operands.dtype:
        tensor = add_dequantized(program, tensor, blocks, operands.dtype)
    if name == "v" and operands.is_fp8:
        transposed = add_transposed_values(program, tensors, problem, overhang=keys)
        return _tensor_map(program, transposed, operands.width_v)
    return _tensor_map(program, tensor, MMA_ROWS if name == "q" else keys)


def _tensor_map(program: Program, tensor: Tensor, rows: int) -> TensorMap:
    readable = tensor if tma_can_read(tensor) else add_repack(program, tensor)
    return TensorMap(readable, (rows, SLAB_ROW_BYTES // tensor.dtype.size))


def _head_scales(scales: Scales) -> dict[str, Argument]:
    grids = (scales.grids.get(name) for name in SCALED)
    views = [grid.view if grid and grid.scheme == "tensor" else None for grid in grids]
    return {
        **{f"{name}_scales": view for name, view in zip(SCALED, views, strict=True)},
        "scale_batch_strides": tuple(view.byte_strides[0] if view else 0 for view in views),
        "scale_head_strides": tuple(view.byte_strides[1] if view else 0 for view in views),
        "scale_bytes": tuple(view.dtype.size if view else 0 for view in views),
    }


def _tiles(problem: Problem, kernel: hopper.HopperAttention) -> int:
    return problem.batch * problem.heads * ceil_div(problem.seq_q, kernel.tile[0])


def _schedule(
    program: Program,
    tensors: Tensors,
    problem: Problem,
    kernel: hopper.HopperAttention,
    target: Target,
) -> dict[str, Argument]:
    tiles, claimed = _tiles(problem, kernel), None
    uneven = kernel.operands.causal or kernel.operands.window or any(n in tensors for n in LENGTHS)
    uneven |= kernel.lister is not None
    if uneven and tiles > target.sm_count:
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
        section = max(section, ceil_div(_LEAST_SECTION_WAVES * target.sm_count, query_tiles))
    section = min(round_up(max(section, 1), sharers), heads)
    return {
        "claimed": claimed,
        "tiles": tiles,
        "query_tiles": query_tiles,
        "section_heads": section,
        "odd_heads": heads % section,
        "batch_is_inner": batch_is_inner,
    }
