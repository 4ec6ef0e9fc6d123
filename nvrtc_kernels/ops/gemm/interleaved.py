"""A pair of weights whose columns alternate in memory: `w[..., 0::2]` and `w[..., 1::2]`.

TMA cannot skip elements. So a kernel multiplies by `w` itself, and separates its accumulators.
"""

from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.copy.lowering import add_copy

INTERLEAVED = "interleaved"  # as a spec's layout_b


def is_interleaved(first: Tensor, second: Tensor | None) -> bool:
    if second is None or second.follows != first.buffer or first.strides[-1] != 2:
        return False
    return first.broadcast_to(first.shape).strides == second.broadcast_to(first.shape).strides


def halves(program: Program, whole: Tensor) -> tuple[Tensor, Tensor]:
    """Its even columns, and its odd ones."""
    step = whole.strides[-1]
    even = whole.with_axes(
        (*whole.shape[:-1], whole.shape[-1] // 2), (*whole.strides[:-1], 2 * step)
    )
    return even, program.add_view(f"odd columns of {whole.buffer}", even, step)


def joined(program: Program, first: Tensor, second: Tensor) -> Tensor:
    """The inverse. A pair that does not lie so is copied."""
    shape = *first.shape[:-1], 2 * first.shape[-1]
    if first.size == 0 or is_interleaved(first, second):
        return first.with_axes(shape, (*first.strides[:-1], 1))
    whole = program.add_scratch("even columns", first.dtype, shape)
    even, odd = halves(program, whole)
    add_copy(program, first, even)
    add_copy(program, second, odd)
    return whole
