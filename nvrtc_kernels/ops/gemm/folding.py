"""Folds a batch that shares its weights into M, so that the weights are read once.

The kernel stays the spec's own. It sees one matrix, whose rows run through the whole batch.
"""

from math import prod

from nvrtc_kernels.core.expressions.inputs import INDEXED, argument_name
from nvrtc_kernels.core.scaled import scale_name
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.problem import Problem, ProblemShape
from nvrtc_kernels.ops.gemm.shapes import Groups


def may_fold(spec: GemmFields) -> bool:
    """Not if the epilogue could tell, by naming a row or a matrix, or by reducing each."""
    has_rows = spec.layout_a == spec._result_layout == "row" and spec._groups is Groups.NONE
    return (
        has_rows
        and not spec._parts.reduces("m")
        and spec._formula.text.uses().keys().isdisjoint("gm")
    )


def folded(problem: Problem, spec: GemmFields) -> Problem:
    """The problem itself, unless every tensor has a view that folds."""
    (m, n, k, batch), tensors = problem.shape, problem.tensors
    if batch <= 1 or m == 0 or not may_fold(spec):
        return problem
    rows = problem.result_shape[:-1]
    views = {x: _as_rows(tensors[x], rows) for x in ("a", "c", *spec._parts.names) if x in tensors}
    views |= {name: _shared_matrix(tensors[name]) for name in WEIGHTS if name in tensors}

    for name, grid in problem.scales.items():
        scale = tensors[scale_name(name)]
        has_row_scales = spec.scale_d == "row" if name == "out" else name == "a"
        if has_row_scales:  # a kernel reads one for each row of a, whatever its format
            fits = not grid.tiled and (grid.block[0] == 1 or not grid.format.is_blocked)
            view = _as_rows(scale, rows) if fits else None
        else:
            view = scale if grid.tiled else _shared_matrix(scale)
            view = None if grid.tiled and tensors[name].rank > 2 else view
        views[scale_name(name)] = view

    for use in spec._formula.uses:
        name, axes = argument_name(use.name), use.type.axes
        if axes is not None and INDEXED not in axes:
            view = _as_rows(tensors[name], rows)
            is_also_indexed = sum(x.name == use.name for x in spec._formula.uses) > 1
            fits = view is not None and not is_also_indexed and ("m" in axes or not view.strides[0])
            views[name] = view if fits else None

    if not all(views.values()):
        return problem
    shape = ProblemShape(batch * m, n, k, 1)
    whole = {**tensors, **{name: view for name, view in views.items() if view}}
    return Problem(whole, problem.options, shape, (shape.m, n))


def _as_rows(tensor: Tensor, rows: Shape) -> Tensor | None:
    """A matrix whose rows run through the batch axes too, if a view can be that."""
    whole = tensor.broadcast_to((*rows, *(tensor.shape[-1:] or (1,))))
    extents, (strides,) = merge_axes(rows, [whole.strides])
    if len(extents) > 1:
        return None
    return whole.with_axes((prod(rows), whole.shape[-1]), (sum(strides), whole.strides[-1]))


def _shared_matrix(tensor: Tensor) -> Tensor | None:
    """The one matrix that a batch repeats, if it does."""
    if any(tensor.broadcast_to(tensor.shape).strides[:-2]):
        return None
    return tensor.with_axes(tensor.shape[-2:], tensor.strides[-2:])
