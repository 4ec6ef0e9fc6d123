"""Turns a call of `moe_backward` into steps. With z the saved pre-activations, those are:

    dz, weight * activations, dweights  <-  the rows of dy  @  w_out.mT, and an epilogue in z
    dw_out                              <-  (weight * activations).mT  @  the rows of dy
    dw_in                               <-  (the rows of x).mT  @  dz
    dx                                  <-  dz  @  w_in.mT, summed over each token's rows

TMA reads dy and x from copies in the experts' order. Those and dx's rows share one buffer.
"""

from nvrtc_kernels.core.dtypes import FP32
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors, merge_axes
from nvrtc_kernels.ops.copy.lowering import add_copy
from nvrtc_kernels.ops.copy.summing import add_sum
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.results import RESULTS
from nvrtc_kernels.ops.gemm.spec import GroupedGemmSpec
from nvrtc_kernels.ops.moe.backward.fields import DZ, ROW_SUMS, WEIGHTED, BackwardFields
from nvrtc_kernels.ops.moe.lowering import matrices_of
from nvrtc_kernels.ops.moe.options import SAVED, W_IN
from nvrtc_kernels.ops.moe.problem import Problem
from nvrtc_kernels.ops.moe.routing import add_combine, add_dispatch, add_sort
from nvrtc_kernels.ops.moe.weights import halves


class Lowering:
    def __init__(
        self, spec: BackwardFields, problem: Problem, config: GemmConfig, target: Target
    ) -> None:
        self._spec, self._problem, self._config, self._target = spec, problem, config, target
        self._program, self._sizes, self._dtype = (
            Program(),
            problem.sizes,
            problem.tensors["x"].dtype,
        )
        self._gradients = {name: problem.tensors[gradient_name(name)] for name in spec._wanted}
        self._routing = add_sort(self._program, problem)

    def program(self) -> Program:
        program, spec, gradients = self._program, self._spec, self._gradients
        made, dz = self._add_dz()
        with program.temporaries():
            self._add_from_dy(made)
        if "w_in" in gradients:
            with program.temporaries():
                x = add_dispatch(program, self._problem.tensors["x"], self._routing)
                for name, each in zip(W_IN, dz, strict=False):
                    self._add_weights_gradient(x, each, gradients[name])
        if "x" in gradients:
            rows = self._add_rows("rows of dx", self._sizes.hidden)
            w_in = self._problem.w_in.widened(program, self._dtype)
            for gemm, each, weights in zip(spec._to_x, dz, w_in, strict=True):
                self._multiply(gemm, each, weights.transposed(), [rows], {"earlier": rows})
            add_combine(program, rows, self._routing, gradients["x"])
        return program

    def _add_dz(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The gradient of each pre-activation, and the same as the arrays of w_in take them."""
        spec, width = self._spec, self._sizes.intermediate
        if not self._gradients.keys() & {"x", "w_in"}:
            return {}, []
        if not spec.fused:
            each = {name: self._add_rows(name, width) for name in DZ[: 1 + spec._is_paired]}
            return each, list(each.values())
        whole = self._add_rows("dz", 2 * width)
        return dict(zip(DZ, halves(self._program, whole, spec.fused), strict=True)), [whole]

    def _add_from_dy(self, made: dict[str, Tensor]) -> None:
        program, spec, sizes, gradients = self._program, self._spec, self._sizes, self._gradients
        dy = add_dispatch(program, self._problem.tensors["dy"], self._routing)
        if "w_out" in gradients:
            made[WEIGHTED] = self._add_rows(WEIGHTED, sizes.intermediate)
        if "weights" in gradients:
            made[ROW_SUMS] = program.add_scratch(ROW_SUMS, FP32, (sizes.rows,))
        for name in spec._wanted_inputs:
            made[name] = program.add_scratch(
                f"sums for {name}", FP32, (sizes.experts, sizes.intermediate)
            )
        self._add_through_activation(dy, made)
        for name in spec._wanted_inputs:
            self._add_input_gradient(made[name], spec._coordinates_of(name), gradients[name])
        if spec._through_bias:
            self._add_through_bias(dy, made)
        if "weights" in gradients:
            self._add_routing_gradient(made[ROW_SUMS], gradients["weights"])
        if "w_out" in gradients:
            self._add_weights_gradient(made[WEIGHTED], dy, gradients["w_out"])

    def _add_through_activation(self, dy: Tensor, made: Tensors) -> None:
        program, problem = self._program, self._problem
        inputs = {f"z{i}": x for i, x in enumerate(matrices_of(program, problem.tensors[SAVED]))}
        inputs |= {self._spec._numbered_inputs[name]: x for name, x in problem.inputs.items()}
        inputs["weight"] = _as_column(self._routing.weight_of_row)
        for gemm, names in self._spec._through_activation:
            with program.temporaries():
                (w_out,) = problem.w_out.widened(program, self._dtype)
                self._multiply(gemm, dy, w_out.transposed(), [made[x] for x in names], inputs)

    def _add_through_bias(self, dy: Tensor, made: Tensors) -> None:
        assert self._spec._through_bias
        (gemm, names), sizes = self._spec._through_bias, self._sizes
        inputs = {"dy": dy, "bias": self._problem.tensors["out_bias"]}
        inputs["weight"] = _as_column(self._routing.weight_of_row)
        if ROW_SUMS in made:
            inputs["earlier"] = _as_column(made[ROW_SUMS])
        a, b = (
            dy.broadcast_to((sizes.rows, 0)),
            dy.with_axes((sizes.experts, 0, sizes.hidden), (0, 0, 1)),
        )
        results = [made[x] if x == ROW_SUMS else self._gradients[x] for x in names]
        self._multiply(gemm, a, b, results, inputs)

    def _add_input_gradient(self, sums: Tensor, coordinates: list[str], gradient: Tensor) -> None:
        """`sums` has an element for each g and n. The input broadcasts along any axis of size 1."""
        axes = zip(range(gradient.rank), coordinates, strict=False)
        kept = {axis: "gn".index(name) for axis, name in axes if gradient.shape[axis] != 1}
        order = [*kept.values(), *({0, 1} - {*kept.values()})]
        add_sum(self._program, sums.permuted(order), gradient.permuted(list(kept)))

    def _add_routing_gradient(self, row_sums: Tensor, gradient: Tensor) -> None:
        program, to = self._program, gradient
        if len(merge_axes(gradient.shape, [gradient.strides])[0]) > 1 and gradient.size:
            flat = program.add_scratch("dense dweights", gradient.dtype, (gradient.size,))
            to = flat.with_axes(gradient.shape, (gradient.shape[1], 1))
        column = to.with_axes((to.size, 1), (sum(merge_axes(to.shape, [to.strides])[1][0]), 0))
        add_combine(program, _as_column(row_sums), self._routing._replace(top=1), column)
        if to is not gradient:
            add_copy(program, to, gradient)

    def _add_weights_gradient(self, left: Tensor, right: Tensor, gradient: Tensor) -> None:
        """Of left.mT @ right for each expert, which is computed as the gradient lies in memory."""
        if gradient.strides[-2] == 1:
            left, right, gradient = right, left, gradient.transposed()
        self._multiply(self._spec._to_weights, left.transposed(), right, [gradient], {})

    def _add_rows(self, name: str, columns: int) -> Tensor:
        return self._program.add_scratch(name, self._dtype, (self._sizes.rows, columns))

    def _multiply(
        self, gemm: GroupedGemmSpec, a: Tensor, b: Tensor, results: list[Tensor], inputs: Tensors
    ) -> None:
        operands = {"a": a, "b": b, "offsets": self._routing.offsets}
        operands |= zip(RESULTS, results, strict=False)
        operands |= {argument_name(name): x for name, x in inputs.items()}
        scalars = {argument_name(x): name for name, x in self._spec._numbered_inputs.items()}
        problem = gemm._problem(operands, Options([("scalar_names", scalars)]))
        gemm._add_steps(self._program, problem, self._target, self._config)


def _as_column(vector: Tensor) -> Tensor:
    return vector.with_axes((vector.size, 1), (1, 0))
