"""Turns a GEMM call into steps: one kernel, with copies and conversions round it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nvrtc_kernels.core.dtypes import FP32, DType
from nvrtc_kernels.core.program import MemsetStep, Program, tma_can_read, tma_can_write
from nvrtc_kernels.core.scaled import MX_BLOCKS
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack
from nvrtc_kernels.ops.gemm.tiling import Tiling, Views
from nvrtc_kernels.ops.quantize.grid import Grids, ScaleGrid
from nvrtc_kernels.ops.quantize.lowering import add_dequantized

_WORD_BYTES = 4


class _Factor(NamedTuple):
    data: Tensor
    scales: ScaleGrid | None

    def transposed(self) -> "_Factor":
        return _Factor(self.data.transposed(), self.scales and self.scales.transposed())


def lower(
    tensors: Tensors, grids: Grids, kernel: Tiling, transposed: bool, target: Target
) -> Program:
    """With `transposed`, computes out.T = b.T @ a.T."""
    program = Program()
    out, wanted = tensors["out"], kernel.operands
    if out.size == 0:
        return program
    batch = out.shape[:-2]
    first, second = (_Factor(tensors[name], grids.get(name)) for name in "ab")
    second = second.transposed()
    c = tensors["c"].broadcast_to(out.shape) if "c" in tensors else None
    if transposed:
        first, second, c, out = second, first, c and c.transposed(), out.transposed()
    a, a_scales = _for_kernel(program, first, wanted.dtype_a, wanted.a_is_k_major, batch)
    b, b_scales = _for_kernel(program, second, wanted.dtype_b, wanted.b_is_k_major, batch)

    # Batch axes that will not merge into the kernel's are all made dense, and then they do.
    scales = [grid.view for grid in (a_scales, b_scales) if grid]
    tangled = len(_merge_batch([a, b, c or out, out, *scales])[0]) > kernel.batch_axes
    a, b = (_readable(program, operand, tangled) for operand in (a, b))
    a_scales, b_scales = (x and _gatherable(program, x, tangled) for x in (a_scales, b_scales))
    direct = kernel.stores_directly or tma_can_write(out)
    direct &= not tangled or _has_dense_batch(out)
    d = out if direct else program.add_scratch("result", out.dtype, out.shape)
    if c and (tangled or c.dtype is not d.dtype or not (kernel.stores_directly or tma_can_read(c))):
        add_copy(program, c, d)
        c = d

    views = _with_batch_axes(Views(a, b, c, d, a_scales, b_scales), kernel.batch_axes)
    program.steps.append(kernel.step(views, transposed, target))
    if not direct:
        add_copy(program, d, out)
    return program


def _for_kernel(
    program: Program, factor: _Factor, dtype: DType, k_major: bool, batch: Shape
) -> _Factor:
    """From (..., span, K). The data gets the kernel's dtype and orientation, and its batch axes."""
    data, scales = factor if k_major else factor.transposed()
    if data.size == 0:
        data, scales = _zeros_like(program, data, dtype), None
    elif data.dtype is not dtype:
        data, scales = add_dequantized(program, data, scales, dtype), None
    if scales:
        view = scales.view
        if view.dtype is not FP32 and scales.block not in MX_BLOCKS:
            unique = view.without_repeats()
            widened = program.add_scratch(f"widened {view.buffer}", FP32, unique.shape)
            add_copy(program, unique, widened)
            view = widened.broadcast_to(view.shape)
        scales = replace(scales, view=view.broadcast_to(batch + view.shape[-2:]))
    return _Factor(data.broadcast_to(batch + data.shape[-2:]), scales)


def _zeros_like(program: Program, operand: Tensor, dtype: DType) -> Tensor:
    """For K = 0: a stand-in with K = 1, whose product is the zero sum."""
    shape = tuple(max(extent, 1) for extent in operand.shape)
    zeros = program.add_scratch(f"zeros for {operand.buffer}", dtype, shape[-1:])
    program.steps.append(MemsetStep(zeros.buffer, zeros.span[1]))
    return zeros.broadcast_to(shape)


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


def _readable(program: Program, operand: Tensor, tangled: bool) -> Tensor:
    if tangled and not _has_dense_batch(operand):
        return add_repack(program, operand, expand=True)
    return operand if tma_can_read(operand) else add_repack(program, operand, expand=tangled)


def _merge_batch(tensors: Sequence[Tensor]) -> tuple[Shape, list[Shape]]:
    return merge_axes(tensors[0].shape[:-2], [tensor.strides for tensor in tensors])


def _has_dense_batch(tensor: Tensor) -> bool:
    return len(_merge_batch([tensor])[0]) <= 1


def _with_batch_axes(views: Views, count: int) -> Views:
    tensors = {i: x.view if isinstance(x, ScaleGrid) else x for i, x in enumerate(views) if x}
    shape, strides = _merge_batch(list(tensors.values()))
    missing = count - len(shape)
    merged: list[Any] = list(views)
    for (i, tensor), own in zip(tensors.items(), strides, strict=True):
        view = tensor.with_axes(
            (1,) * missing + shape + tensor.shape[-2:], (0,) * missing + own + tensor.strides[-2:]
        )
        merged[i] = replace(merged[i], view=view) if isinstance(merged[i], ScaleGrid) else view
    return Views(*merged)
