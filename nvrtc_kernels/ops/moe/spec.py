"""What a mixture of experts computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.gemm.spec import GatheringGemmSpec, GroupedGemmSpec
from nvrtc_kernels.ops.moe import lowering, reference, samples
from nvrtc_kernels.ops.moe.config import MoeConfig
from nvrtc_kernels.ops.moe.fields import MoeFields
from nvrtc_kernels.ops.moe.options import MOE, SAVED, moe_call, operands
from nvrtc_kernels.ops.moe.problem import read_problem
from nvrtc_kernels.ops.moe.routing import COMBINE, DISPATCH, Move, move_variant, sort_variant


@dataclass(frozen=True, kw_only=True)
class MoeSpec(MOE.spec_fields(), MoeFields):  # type: ignore[misc]
    """A mixture of experts: each token goes through the experts that it names.

    `w_in` and `w_out` each hold the fields with which a `GemmSpec` describes its `b`, such as
    {"weights": "mxfp4"} or {"layout_b": "row"}. By default they are the `.mT` of dense weights in
    `dtype`. `inputs` declares the epilogue's, as {"bias": "bf16[:,:]"}, and `out_bias` is a dtype.
    The other fields are as in `moe`.
    """

    _operator, _config_type, _keywords = "moe", MoeConfig, MOE

    def _call(
        self,
        x: Any,
        experts: Any,
        weights: Any,
        w_in: Any,
        w_out: Any,
        *,
        out: Any = None,
        **options: Any,
    ) -> Call:
        return moe_call(operands(x, experts, weights, w_in, w_out), out, MOE.for_plan(options))

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        sizes, dtype = self._checked(tensors, options).sizes, parse_dtype(self.dtype)
        y = Tensor.dense("out", dtype, (sizes.tokens, sizes.hidden))
        if self.return_preactivations:
            return [y, Tensor.dense(SAVED, dtype, sizes.saved_shape(self._is_paired))]
        if SAVED in tensors:
            raise SpecError(f"out holds {SAVED}. Set return_{SAVED}=True, or give only y.")
        return [y]

    @cached_property
    def _gemms(self) -> tuple[GroupedGemmSpec, GroupedGemmSpec]:
        saved = self._derivatives.preactivations if self.return_preactivations else []
        # Each expert of ordered weights needs the columns of x in an order of its own.
        kind = GroupedGemmSpec if self._first.ordered else GatheringGemmSpec
        own = dict(self.w_out)
        if self.out_bias:
            own |= {"epilogue": "acc + bias[g, n]", "inputs": (("bias", f"{self.out_bias}[:,:]"),)}
        first = self._by_w_in(", ".join([self._activation, *saved]), kind)
        return first, self._gemm(self.hidden, self.intermediate, **own)

    def _configured(self, config: MoeConfig | None) -> list[lowering.Gemm]:
        return list(map(lowering.Gemm, self._gemms, (config or MoeConfig())._split()))

    def _candidates(self, target: Target) -> list[MoeConfig]:
        """Each GEMM's own, beside the best of the other's."""
        firsts, seconds = (gemm._candidates(target) for gemm in self._gemms)
        pairs = [(x, seconds[0]) for x in firsts] + [(firsts[0], x) for x in seconds]
        return list(
            dict.fromkeys(MoeConfig._joining(x, y) for x, y in pairs if x.family == y.family)
        )

    def _variants(self, target: Target, config: MoeConfig | None) -> list[Variant]:
        gemms, dtype = self._configured(config), parse_dtype(self.dtype)
        needed = [x for gemm in gemms for x in gemm.spec._variants(target, gemm.config)]
        needed += [
            move_variant(Move(x, dtype, dtype))
            for x in (COMBINE, DISPATCH)[: 1 + self._first.ordered]
        ]
        return list(dict.fromkeys([*needed, sort_variant()]))

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: MoeConfig | None
    ) -> Program:
        problem = read_problem(tensors, options, self.fused)
        return lowering.lower(problem, self.fused, self._configured(config), target)

    def _typical_call(self) -> tuple[Tensors, Options]:
        tensors, options = samples.typical_call(self)
        return tensors | {x.buffer: x for x in self._results(tensors, options)}, options

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        return samples.layer_samples(self, rng)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return reference.moe_references(self, sample.arguments, self.return_preactivations)
