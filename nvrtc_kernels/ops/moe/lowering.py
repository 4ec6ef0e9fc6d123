"""Turns a call of `moe` into steps: a sort, two grouped GEMMs and a weighted sum."""

from collections.abc import Sequence
from typing import NamedTuple

from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import Program, tma_can_read
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.copy.lowering import add_repack
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.results import RESULTS
from nvrtc_kernels.ops.gemm.spec import GroupedGemmSpec
from nvrtc_kernels.ops.moe.options import SAVED
from nvrtc_kernels.ops.moe.problem import Problem
from nvrtc_kernels.ops.moe.routing import Routing, add_combine, add_dispatch, add_sort

_MOST_GATHERED_STRIDE = 2**32 - 1  # in bytes


class Gemm(NamedTuple):
    spec: GroupedGemmSpec
    config: GemmConfig


def lower(problem: Problem, fused: str | None, gemms: Sequence[Gemm], target: Target) -> Program:
    program, tensors, sizes = Program(), problem.tensors, problem.sizes
    if sizes.tokens == 0:
        return program
    (first, second), dtype = gemms, tensors["x"].dtype
    routing = add_sort(program, problem)
    activations = program.add_scratch("activations", dtype, (sizes.rows, sizes.intermediate))

    with program.temporaries():
        w_in = problem.w_in.unfused(program, fused)
        results = [activations, *(matrices_of(program, tensors[SAVED]) if SAVED in tensors else ())]
        operands = _rows_of_x(program, tensors["x"], routing, first.spec)
        operands |= {"offsets": routing.offsets, **w_in.tensors, **problem.inputs}
        operands |= zip(RESULTS, results, strict=False)
        options = Options([*w_in.keys, ("inputs", problem.given_inputs)])
        first.spec._add_steps(program, first.spec._problem(operands, options), target, first.config)

    outputs = program.add_scratch("outputs", dtype, (sizes.rows, sizes.hidden))
    operands = {
        "a": activations,
        "offsets": routing.offsets,
        "out": outputs,
        **problem.w_out.tensors,
    }
    if bias := tensors.get("out_bias"):
        operands[argument_name("bias")] = bias
    product = second.spec._problem(operands, Options(problem.w_out.keys))
    second.spec._add_steps(program, product, target, second.config)
    add_combine(program, outputs, routing, tensors["out"], weighs=True)
    return program


def matrices_of(program: Program, stack: Tensor) -> list[Tensor]:
    first = stack.with_axes(stack.shape[1:], stack.strides[1:])
    later = range(1, stack.shape[0])
    return [
        first,
        *(program.add_view(f"{stack.buffer}[{i}]", first, i * stack.strides[0]) for i in later),
    ]


def _rows_of_x(
    program: Program, x: Tensor, routing: Routing, gemm: GroupedGemmSpec
) -> dict[str, Tensor]:
    if not gemm._gathers:
        return {"a": add_dispatch(program, x, routing)}
    x = x.broadcast_to(x.shape)
    if x.size and not (tma_can_read(x) and x.byte_strides[0] <= _MOST_GATHERED_STRIDE):
        x = add_repack(program, x)
    rows = routing.token_of_row
    return {"a": x.with_axes((rows.size, x.shape[1]), x.strides), "row_indices": rows}
