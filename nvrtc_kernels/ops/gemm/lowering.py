"""Turns a GEMM call into steps: its kernel, with copies and conversions round it."""

from collections.abc import Sequence
from dataclasses import replace

from nvrtc_kernels.core.dtypes import FP32, UINT8, DType
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.program import Program, tma_can_read, tma_can_write
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors, merge_axes
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack, add_stacked
from nvrtc_kernels.ops.gemm.epilogue import Result
from nvrtc_kernels.ops.gemm.heuristic import Choice
from nvrtc_kernels.ops.gemm.inputs import input_arguments
from nvrtc_kernels.ops.gemm.interleaved import joined
from nvrtc_kernels.ops.gemm.kernel import Factor, GemmKernel, Views
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.packed import as_bytes
from nvrtc_kernels.ops.gemm.paths import Operands
from nvrtc_kernels.ops.gemm.problem import Problem
from nvrtc_kernels.ops.gemm.reductions import Partials, add_join, join_variant
from nvrtc_kernels.ops.quantize.grid import ScaleGrid
from nvrtc_kernels.ops.quantize.lowering import add_dequantized
from nvrtc_kernels.ops.weights import lowering as weights

_WORD_BYTES = 4


def add_gemm(
    program: Program, problem: Problem, formula: Formula, choice: Choice, target: Target
) -> None:
    """A grouped GEMM is a batch whose matrices all share `a` and `out`."""
    kernel, tensors, grids = choice.kernel, problem.tensors, problem.scales
    wanted, offsets, (m, n, _, count) = kernel.operands, tensors.get("offsets"), problem.shape
    batch = (max(count, 1),) if wanted.grouped else problem.result_shape[:-2]
    shape, reduced = (*batch, m, n), [_lines(tensors, x) for x in wanted.epilogue.reductions]
    if 0 in shape:
        for result, lines in zip(wanted.epilogue.reductions, reduced, strict=True):
            add_join(program, join_variant(wanted.epilogue, result), Partials(None), lines)
        return
    outs = [tensors[each.name].broadcast_to(shape) for each in wanted.epilogue.matrices]
    a = [Factor(tensors["a"], grids.get("a"))]
    b = [Factor(tensors[name], grids.get(name)).transposed() for name in WEIGHTS if name in tensors]
    # b is also empty with no groups, where a has a K that nothing reads.
    if b[0].data.size == 0 or (problem.alpha_is_zero and not kernel.tests_alpha):
        a = [Factor(a[0].data.with_axes((*a[0].data.shape[:-1], 0), a[0].data.strides), None)]
        b = [Factor(x.data.with_axes((n, 0), (0, 0)), None) for x in b]
    elif problem.packed:
        a, b = _with_packed(program, a[0].data, problem, wanted, batch)
    if wanted.packed and b[0].data.size == 0:
        zeros = program.add_scratch("zero weights", UINT8, (1, wanted.packed.matrix_bytes(n, 1)))
        program.add_memset(zeros)
        b = [Factor(zeros, None)] * len(b)
    if wanted.interleaved:
        b = [Factor(joined(program, *(x.data.transposed() for x in b)), None).transposed()]
    c = tensors["c"].broadcast_to(shape) if "c" in tensors else None
    inputs = input_arguments(program, formula, kernel, problem, shape)
    if wanted.epilogue.transposed:
        a, b, c, shape = b, a, c and c.transposed(), (*batch, n, m)
        outs = [each.transposed() for each in outs]
    if wanted.swaps_at_launch:
        a, b = b, a
    a = [_for_kernel(program, each, wanted.dtype_a, wanted.a_is_k_major, batch) for each in a]
    b = [_for_kernel(program, each, wanted.dtype_b, wanted.b_is_k_major, batch) for each in b]

    # Batch axes that will not merge into the kernel's are all made dense, and then they do.
    views = Views(a, b, c, outs, shape, reduced, offsets, inputs, tensors.get("row_indices"))
    tangled = len(_merge_batch(_batched(views))[0]) > kernel.batch_axes
    a, b = ([_readable(program, each, tangled) for each in side] for side in (a, b))
    d = [_writable(program, each, kernel, tangled, each is outs[0]) for each in outs]
    c = c and _addend(program, c, d[0] if d else None, kernel, tangled)

    views = _with_batch_axes(views._replace(a=a, b=b, c=c, d=d), kernel.batch_axes)
    kernel.add_steps(program, views, choice.splits, target)
    for written, out in zip(d, outs, strict=True):
        if written is not out:
            add_copy(program, written, out)


def _with_packed(
    program: Program, a: Tensor, problem: Problem, wanted: Operands, batch: Shape
) -> tuple[list[Factor], list[Factor]]:
    """On load, b stays bytes and a takes its order. Otherwise b is dequantised."""
    assert problem.packed
    b, offsets = [], problem.tensors.get("offsets")
    for name, packing in problem.packed.packings:
        each = raw = as_bytes(problem.tensors[name], packing)
        if not wanted.packed:
            shape = (*raw.shape[:-2], packing.n, packing.k)
            each = program.add_scratch(f"dequantized {name}", a.dtype, shape)
            weights.add_dequantize(program, raw, packing, each)
            each = each if problem.packed.transposed else each.transposed()
        b.append(Factor(each, None))
    if wanted.packed and packing.scheme.ordered:
        lead = () if offsets else batch
        in_order = program.add_scratch("a in order", a.dtype, (*lead, *a.shape[-2:]))
        views = a.broadcast_to(in_order.shape), in_order, raw.broadcast_to(batch + raw.shape[-2:])
        source, result, stack = (add_stacked(program, x) for x in views)
        weights.add_permute(program, source, result, stack, packing, offsets)
        a = in_order
    return [Factor(a, None)], b


def _lines(tensors: Tensors, result: Result) -> Tensor:
    """A reduction's result, without the axis that it reduces."""
    assert result.reduction
    tensor = tensors[result.name]
    return tensor.permuted((*range(tensor.rank - 2), -3 - result.reduction.axis))


def _writable(
    program: Program, out: Tensor, kernel: GemmKernel, tangled: bool, is_first: bool
) -> Tensor:
    takes_any_view = kernel.writes_any_view and (is_first or kernel.stores_directly)
    if (takes_any_view or tma_can_write(out)) and (not tangled or _has_dense_batch(out)):
        return out
    name = f"result for {out.buffer}"
    if kernel.operands.grouped:  # the groups share it
        return program.add_scratch(name, out.dtype, out.shape[-2:]).broadcast_to(out.shape)
    return program.add_scratch(name, out.dtype, out.shape)


def _for_kernel(
    program: Program, factor: Factor, dtype: DType, k_major: bool, batch: Shape
) -> Factor:
    """From (..., span, K). The data gets the kernel's dtype and orientation, and its batch axes."""
    data, scales = factor if k_major else factor.transposed()
    if data.size == 0:
        data, scales = _zeros_like(program, data, dtype), None
    elif data.dtype is not dtype:
        data, scales = add_dequantized(program, data, scales, dtype), None
    if scales:
        view = scales.view
        if view.dtype is not FP32 and FP32 in scales.format.scale_dtypes:
            unique = view.without_repeats()
            widened = program.add_scratch(f"widened {view.buffer}", FP32, unique.shape)
            add_copy(program, unique, widened)
            view = widened.broadcast_to(view.shape)
        scales = replace(scales, view=view.broadcast_to(batch + view.shape[-2:]))
    return Factor(data.broadcast_to(batch + data.shape[-2:]), scales)


def _zeros_like(program: Program, operand: Tensor, dtype: DType) -> Tensor:
    """For K = 0: a stand-in with K = 1, whose product is the zero sum."""
    shape = tuple(max(extent, 1) for extent in operand.shape)
    zeros = program.add_scratch(f"zeros for {operand.buffer}", dtype, shape[-1:])
    program.add_memset(zeros)
    return zeros.broadcast_to(shape)


def _readable(program: Program, factor: Factor, tangled: bool) -> Factor:
    data, scales = factor
    if not tma_can_read(data) or (tangled and not _has_dense_batch(data)):
        data = add_repack(program, data, expand=tangled)
    return Factor(data, scales and _gatherable(program, scales, tangled))


def _gatherable(program: Program, grid: ScaleGrid, tangled: bool) -> ScaleGrid:
    """The kernel fetches words, and four MX scales along K must make one."""
    view = grid.view
    in_words = view.dtype is FP32 or (
        view.aligned
        and (view.shape[-1] == 1 or view.strides[-1] == 1)
        and all(stride % _WORD_BYTES == 0 for stride in view.strides[:-1])
    )
    if in_words and (not tangled or _has_dense_batch(view)):
        return grid
    return replace(grid, view=add_repack(program, view, expand=tangled))


def _addend(
    program: Program, c: Tensor, d: Tensor | None, kernel: GemmKernel, tangled: bool
) -> Tensor:
    """If c must be copied, the result's own memory is the place for it, where that will do."""
    dtype = kernel.operands.epilogue.c_dtype
    if c.dtype is dtype and not tangled and (kernel.stores_directly or tma_can_read(c)):
        return c
    if not d or d.dtype is not dtype or not (kernel.stores_directly or tma_can_read(d)):
        d = program.add_scratch("repacked c", dtype, c.shape)
    add_copy(program, c, d)
    return d


def _batched(views: Views) -> list[Tensor]:
    factors = views.a + views.b
    scales = [each.scales.view for each in factors if each.scales]
    return [*views.d, *filter(None, [views.c]), *(each.data for each in factors), *scales]


def _merge_batch(tensors: Sequence[Tensor]) -> tuple[Shape, list[Shape]]:
    return merge_axes(tensors[0].shape[:-2], [tensor.strides for tensor in tensors])


def _has_dense_batch(tensor: Tensor) -> bool:
    return len(_merge_batch([tensor])[0]) <= 1


def _with_batch_axes(views: Views, count: int) -> Views:
    tensors = _batched(views)
    shape, strides = _merge_batch(tensors)
    missing = count - len(shape)
    merged = {  # by identity, since hashing a tensor would pin its sizes
        id(x): x.with_axes(
            (1,) * missing + shape + x.shape[-2:], (0,) * missing + own + x.strides[-2:]
        )
        for x, own in zip(tensors, strides, strict=True)
    }
    a, b = (
        [Factor(merged[id(data)], x and replace(x, view=merged[id(x.view)])) for data, x in side]
        for side in (views.a, views.b)
    )
    c, d = views.c and merged[id(views.c)], [merged[id(each)] for each in views.d]
    return views._replace(a=a, b=b, c=c, d=d, shape=(1,) * missing + shape + views.shape[-2:])
