"""What the gradient of a mixture of experts computes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nvrtc_kernels.core.dtypes import FP32, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.copy.summing import sum_variant
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.selection import FAMILIES
from nvrtc_kernels.ops.moe import samples
from nvrtc_kernels.ops.moe.backward import reference
from nvrtc_kernels.ops.moe.backward.fields import BackwardFields
from nvrtc_kernels.ops.moe.backward.lowering import Lowering
from nvrtc_kernels.ops.moe.backward.options import BACKWARD, backward_call
from nvrtc_kernels.ops.moe.config import MoeBackwardConfig
from nvrtc_kernels.ops.moe.options import FLOATS, SAVED, operands
from nvrtc_kernels.ops.moe.problem import Sizes, read_problem
from nvrtc_kernels.ops.moe.routing import COMBINE, DISPATCH, Move, move_variant, sort_variant
from nvrtc_kernels.ops.quantize.lowering import dequantize_variant
from nvrtc_kernels.ops.weights.lowering import dequantize_variants


@dataclass(frozen=True, kw_only=True)
class MoeBackwardSpec(BackwardFields):
    """The gradients of a mixture of experts.

    `wrt` is as in `moe_backward`, and the other fields are `MoeSpec`'s.
    """

    _operator, _config_type, _keywords = "moe_backward", MoeBackwardConfig, BACKWARD
    _returns_tuple = True

    def _call(
        self,
        dy: Any,
        x: Any,
        experts: Any,
        weights: Any,
        w_in: Any,
        w_out: Any,
        preactivations: Any,
        *,
        out: Any = None,
        **options: Any,
    ) -> Call:
        arrays, given = operands(x, experts, weights, w_in, w_out), BACKWARD.for_plan(options)
        return backward_call(dy, arrays, preactivations, out, given, self.wrt)

    def _own_operands(self, sizes: Sizes) -> list[Tensor]:
        shapes = {"dy": (sizes.tokens, sizes.hidden), SAVED: sizes.saved_shape(self._is_paired)}
        return [
            Tensor.dense(name, parse_dtype(self.dtype), shape) for name, shape in shapes.items()
        ]

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        sizes = self._checked(tensors, options).sizes
        for wanted in self._own_operands(sizes):
            given = tensors[wanted.buffer]
            if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
                raise SpecError(
                    f"{given.buffer} is {given.dtype} of shape {given.shape}. Give {wanted.dtype} "
                    f"of shape {wanted.shape}, as the forward call returns."
                )
        extents = {"g": sizes.experts, "n": sizes.intermediate}
        for name in self._wanted_inputs:
            shape, whole = tensors[name].shape, [extents[x] for x in self._coordinates_of(name)]
            if not tensors[name].broadcasts_to(tuple(whole)):
                raise SpecError(f"{name} has shape {shape}. For a gradient, give {tuple(whole)}.")
        operands = (tensors[name] for name in self._wanted)
        return [
            Tensor.dense(gradient_name(x.buffer), x.dtype, x.shape, x.meaningful_order)
            for x in operands
        ]

    def _candidates(self, target: Target) -> list[MoeBackwardConfig]:
        families = (each.family for each in FAMILIES.running_on(target) if each.has_groups)
        return [MoeBackwardConfig(family=family) for family in families]

    def _variants(self, target: Target, config: MoeBackwardConfig | None) -> list[Variant]:
        wanted, dtype = set(self._wanted), parse_dtype(self.dtype)
        gemms = [
            each.gemm for each in filter(None, [*self._through_activation, self._through_bias])
        ]
        gemms += [self._to_weights] * bool(wanted & {"w_in", "w_out"}) + self._to_x * (
            "x" in wanted
        )
        needed = [x for gemm in gemms for x in gemm._variants(target, _of_gemms(config))]
        needed += [
            sort_variant(),
            *(move_variant(Move(x, dtype, dtype)) for x in (COMBINE, DISPATCH)),
        ]
        for each in FLOATS if "weights" in wanted else ():
            needed += [move_variant(Move(COMBINE, FP32, each)), copy_variant(each, each)]
        for (_, declared), name in zip(
            self._first._input_types.items(), self._numbered_inputs, strict=True
        ):
            needed += [sum_variant(declared.dtype)] if name in wanted else []
        for gemm in map(self._plain_gemm, ("w_in", "w_out")):
            if gemm._scheme:
                needed += dequantize_variants(gemm._scheme, dtype)
            elif gemm._converts_to:
                needed.append(dequantize_variant(gemm._dtypes[1], dtype))
        return list(dict.fromkeys(needed))

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: MoeBackwardConfig | None
    ) -> Program:
        problem = read_problem(tensors, options, self.fused)
        return Lowering(self, problem, _of_gemms(config), target).program()

    def _typical_call(self) -> tuple[Tensors, Options]:
        tensors, options = samples.typical_call(self)
        sizes = read_problem(tensors, options, self.fused).sizes
        tensors |= {x.buffer: x for x in self._own_operands(sizes)}
        return tensors | {x.buffer: x for x in self._results(tensors, options)}, options

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for sample in samples.layer_samples(self, rng):
            given = sample.arguments
            own = {
                "dy": samples.activations(rng, given["x"].shape, self.dtype, given["w_out"]),
                SAVED: reference.saved_on_host(self, given),
            }
            yield replace(sample, arguments=given | own)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return reference.gradient_references(self, sample.arguments)


def _of_gemms(config: MoeBackwardConfig | None) -> GemmConfig:
    return GemmConfig(family=config.family if config else None)
