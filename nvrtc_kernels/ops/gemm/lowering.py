"""Turns a GEMM call into steps: copies for what TMA cannot address, round one kernel."""

from collections.abc import Sequence
from dataclasses import replace

from nvrtc_kernels.core.program import MemsetStep, Program, tma_can_read, tma_can_write
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack
from nvrtc_kernels.ops.gemm.tiling import Tiling


def lower(tensors: Tensors, kernel: Tiling, transposed: bool, target: Target) -> Program:
    """With `transposed`, computes out.T = b.T @ a.T, so that the kernel's result is row-major."""
    program = Program()
    out = tensors["out"]
    if out.size == 0:
        return program
    batch = out.shape[:-2]
    a, b = (tensors[name].broadcast_to(batch + tensors[name].shape[-2:]) for name in "ab")
    c = tensors["c"].broadcast_to(out.shape) if "c" in tensors else None
    if transposed:
        a, b, c, out = b.transposed(), a.transposed(), c and c.transposed(), out.transposed()
    a = a if kernel.operands.a_is_k_major else a.transposed()
    b = b.transposed() if kernel.operands.b_is_k_major else b
    if a.size == 0:
        a, b = _zeros_like(program, a, b)

    # Batch axes that will not merge into the kernel's are all made dense, and then they do.
    tangled = len(_merge_batch([a, b, c or out, out])[0]) > kernel.batch_axes
    a, b = (_readable(program, operand, tangled) for operand in (a, b))
    direct = tma_can_write(out) and not (tangled and not _has_dense_batch(out))
    d = out if direct else program.add_scratch("result", out.dtype, out.shape)
    if c is not None and (tangled or c.dtype is not d.dtype or not tma_can_read(c)):
        add_copy(program, c, d)
        c = d

    left, right, source, result = _with_batch_axes([a, b, c or d, d], kernel.batch_axes)
    program.steps.append(kernel.step(left, right, c and source, result, transposed, target))
    if not direct:
        add_copy(program, d, out)
    return program


def _zeros_like(program: Program, *operands: Tensor) -> list[Tensor]:
    """For K = 0: stand-ins with K = 1, whose product is the zero sum."""
    shapes = [tuple(max(extent, 1) for extent in operand.shape) for operand in operands]
    width = max(shape[-1] for shape in shapes)
    zeros = program.add_scratch("zeros", operands[0].dtype, (width,))
    program.steps.append(MemsetStep(zeros.buffer, zeros.span[1]))
    return [replace(zeros, shape=shape[-1:]).broadcast_to(shape) for shape in shapes]


def _readable(program: Program, operand: Tensor, tangled: bool) -> Tensor:
    if tangled and not _has_dense_batch(operand):
        return add_repack(program, operand, expand=True)
    return operand if tma_can_read(operand) else add_repack(program, operand, expand=tangled)


def _merge_batch(tensors: Sequence[Tensor]) -> tuple[Shape, list[Shape]]:
    return merge_axes(tensors[0].shape[:-2], [tensor.strides for tensor in tensors])


def _has_dense_batch(tensor: Tensor) -> bool:
    return len(_merge_batch([tensor])[0]) <= 1


def _with_batch_axes(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    shape, strides = _merge_batch(tensors)
    missing = count - len(shape)
    return [
        tensor.with_axes(
            (1,) * missing + shape + tensor.shape[-2:], (0,) * missing + own + tensor.strides[-2:]
        )
        for tensor, own in zip(tensors, strides, strict=True)
    ]
