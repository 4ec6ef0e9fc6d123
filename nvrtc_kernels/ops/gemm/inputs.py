"""Brings an epilogue's inputs to a GEMM's kernels."""

from math import prod

from nvrtc_kernels.core.expressions.binding import bind_input, extents_of, spread_along, view_along
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType, argument_name
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.program import Argument, Program, Scalar, tma_can_read
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES, RESULT_SCALE
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.problem import Problem


def input_arguments(
    program: Program, formula: Formula, kernel: GemmKernel, problem: Problem, shape: Shape
) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    tensors, result_scales = problem.tensors, problem.scales.get("out")
    uses, extents = {use.param: use for use in formula.uses}, extents_of(shape, COORDINATES)
    for param, used in kernel.operands.epilogue.inputs:
        value: Tensor | Scalar
        name = argument_name(uses[param].name) if param in uses else param
        if used.axes is None:
            value = Scalar(problem.options.get("scalar_names", {}).get(name, name))
        elif result_scales and param == RESULT_SCALE:
            value = _along_coordinates(program, param, result_scales.view, used, shape, False)
        elif INDEXED in used.axes:
            value = tensors[name]
            value = value.broadcast_to(uses[param].broadcast_shape(value.shape, extents))
        else:
            value = _along_coordinates(program, param, tensors[name], used, shape, True)
            if param in kernel.staged_params and not tma_can_read(value):
                value = add_repack(program, value)
        arguments |= bind_input(param, value)
    return arguments


def _along_coordinates(
    program: Program, param: str, tensor: Tensor, used: InputType, shape: Shape, dense_rows: bool
) -> Tensor:
    """If no view will do, a dense copy."""
    axes = used.axes or ()
    view = view_along(tensor, axes, shape, COORDINATES) if tensor.dtype is used.dtype else None
    if view and (not dense_rows or view.strides[-1] == 1 or view.shape[-1] == 1):
        return view
    whole = spread_along(tensor, axes, shape, COORDINATES)
    name = program.add_scratch(param, used.dtype, (whole.size,)).buffer
    add_copy(program, whole, Tensor.dense(name, used.dtype, whole.shape))
    return Tensor.dense(name, used.dtype, tuple(prod(shape[COORDINATES[x]]) for x in axes) or (1,))
