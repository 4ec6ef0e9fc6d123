"""Sees a GEMM's operands as matrices, whether they are vectors or a linear layer's weights."""

from collections.abc import Iterable

from nvrtc_kernels.core.scaled import scale_name
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.gemm.options import LINEAR_WEIGHT, WEIGHTS

_LIKE_THE_RESULT = ("c", "out", scale_name("out"))


def as_matrices(tensors: Tensors, bare_inputs: Iterable[str]) -> Tensors:
    """As in `matmul`, a vector is a row on the left and a column on the right.

    The result lacks that axis, so whatever broadcasts to the result gains it here.
    """
    views = dict(tensors)
    if weight := views.pop(LINEAR_WEIGHT, None):
        views["b"] = weight.transposed() if weight.rank > 1 else weight
    for name, axis in (("b", -1), ("a", -2)):
        if views[name].rank == 1:
            operands = WEIGHTS if name == "b" else (name,)
            for each in views.keys() & {*operands, *_LIKE_THE_RESULT, *bare_inputs}:
                views[each] = _with_unit_axis(views[each], axis)
    return views


def without_unit_axes(result: Tensor, tensors: Tensors) -> Tensor:
    """The inverse, for the result of these tensors."""
    ranks = tensors["a"].rank, (tensors.get("b") or tensors[LINEAR_WEIGHT]).rank
    kept = [axis for axis, rank in zip((-2, -1), ranks, strict=True) if rank > 1]
    return result.permuted((*range(result.rank - 2), *kept))


def _with_unit_axis(tensor: Tensor, axis: int) -> Tensor:
    place = tensor.rank + 1 + axis
    if place < 0:
        return tensor
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape.insert(place, 1)
    strides.insert(place, 0)
    return tensor.with_axes(shape, strides)
