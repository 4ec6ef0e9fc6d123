"""Sees a GEMM's operands and results as matrices, though some are vectors or lack an axis."""

from collections.abc import Iterable

from nvrtc_kernels.core.scaled import scale_name
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.gemm.options import LINEAR_WEIGHT, WEIGHTS
from nvrtc_kernels.ops.gemm.results import Parts, Reduction


def missing_axes(rank_a: int, rank_b: int, reduction: Reduction | None = None) -> list[int]:
    """Those of its last two that a result lacks. As in `matmul`, a vector is a row on the left and
    a column on the right."""
    ranks = {-1: rank_b, -2: rank_a}
    return [axis for axis in ranks if ranks[axis] == 1 or (reduction and reduction.axis == axis)]


def as_matrices(tensors: Tensors, bare_inputs: Iterable[str], parts: Parts) -> Tensors:
    """Whatever broadcasts to the result gains the same axes as it does."""
    views = dict(tensors)
    if weight := views.pop(LINEAR_WEIGHT, None):
        views["b"] = weight.transposed() if weight.rank > 1 else weight
    ranks = views["a"].rank, views["b"].rank
    missing = {name: missing_axes(*ranks, reduction) for name, reduction in parts.names.items()}
    missing |= dict.fromkeys(("c", scale_name("out"), *bare_inputs), missing_axes(*ranks))
    missing |= {"a": [-2] * (ranks[0] == 1)} | dict.fromkeys(WEIGHTS, [-1] * (ranks[1] == 1))
    for name in views.keys() & missing.keys():
        for axis in missing[name]:
            views[name] = _with_unit_axis(views[name], axis)
    return views


def without_unit_axes(result: Tensor, tensors: Tensors, reduction: Reduction | None) -> Tensor:
    """The inverse, for a result of these tensors."""
    ranks = tensors["a"].rank, (tensors.get("b") or tensors[LINEAR_WEIGHT]).rank
    kept = [axis for axis in (-2, -1) if axis not in missing_axes(*ranks, reduction)]
    return result.permuted((*range(result.rank - 2), *kept))


def _with_unit_axis(tensor: Tensor, axis: int) -> Tensor:
    place = tensor.rank + 1 + axis
    if place < 0:
        return tensor
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape.insert(place, 1)
    strides.insert(place, 0)
    return tensor.with_axes(shape, strides)
