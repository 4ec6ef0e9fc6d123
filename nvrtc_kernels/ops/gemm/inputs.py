"""Brings an epilogue's inputs to a GEMM's kernels."""

from math import prod

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType, argument_name
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.program import Argument, Program, Scalar
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.ops.copy.lowering import add_copy
from nvrtc_kernels.ops.gemm.outcome import COORDINATES, RESULT_SCALE, Outcome
from nvrtc_kernels.ops.quantize.grid import ScaleGrid


def input_arguments(
    program: Program,
    formula: Formula,
    outcome: Outcome,
    tensors: Tensors,
    shape: Shape,
    result_scales: ScaleGrid | None,
) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    names = {use.param: argument_name(use.name) for use in formula.uses}
    for param, used in outcome.inputs:
        if used.axes is None:
            arguments[param] = Scalar(names[param])
            continue
        if result_scales and param == RESULT_SCALE:
            view = _along_coordinates(program, param, result_scales.view, used, shape, False)
        elif INDEXED in used.axes:
            view = tensors[names[param]]
        else:
            view = _along_coordinates(program, param, tensors[names[param]], used, shape, True)
        arguments |= {param: view, f"{param}_shape": view.shape, f"{param}_strides": view.strides}
    return arguments


def _along_coordinates(
    program: Program, param: str, tensor: Tensor, used: InputType, shape: Shape, dense_rows: bool
) -> Tensor:
    """One axis for each coordinate that it may vary along. If no view will do, a copy."""
    spans = [COORDINATES[name] for name in used.axes or ()]
    kept = {axis for span in spans for axis in range(len(shape))[span]}
    whole = tensor.broadcast_to(tuple(n if axis in kept else 1 for axis, n in enumerate(shape)))
    runs = [merge_axes(whole.shape[span], [whole.strides[span]])[1][0] for span in spans]
    extents = tuple(prod(shape[span]) for span in spans) or (1,)
    has_dense_rows = not runs or runs[-1] in ((), (1,))
    if whole.dtype is not used.dtype or max(map(len, runs), default=0) > 1:
        return _dense_copy(program, param, whole, used.dtype, extents)
    if dense_rows and not has_dense_rows:
        return _dense_copy(program, param, whole, used.dtype, extents)
    return whole.with_axes(extents, [sum(run) for run in runs] or [0])


def _dense_copy(program: Program, name: str, tensor: Tensor, dtype: DType, shape: Shape) -> Tensor:
    program.add_scratch(name, dtype, (tensor.size,))
    add_copy(program, tensor, Tensor.dense(name, dtype, tensor.shape))
    return Tensor.dense(name, dtype, shape)
