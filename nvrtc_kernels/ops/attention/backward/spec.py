"""What attention's backward pass computes: `AttentionBackwardSpec`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nvrtc_kernels.core.dtypes import FP32, parse_dtype
from nvrtc_kernels.core.fields import require_same
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.attention import samples as forward_samples
from nvrtc_kernels.ops.attention.backward import lowering, reference, samples, selection
from nvrtc_kernels.ops.attention.backward.config import AttentionBackwardConfig
from nvrtc_kernels.ops.attention.backward.fields import BackwardFields
from nvrtc_kernels.ops.attention.backward.options import BACKWARD, backward_call
from nvrtc_kernels.ops.attention.backward.problem import read_backward_problem
from nvrtc_kernels.ops.attention.options import without_hints
from nvrtc_kernels.ops.attention.problem import result_shapes

_DEFAULTS = AttentionBackwardConfig()


@dataclass(frozen=True)
class AttentionBackwardSpec(BackwardFields):
    """The gradients of attention.

    It has the fields of `AttentionSpec`, where `out_dtype` is that of o and do. `wrt` names the
    tensors to differentiate by, as ("q", "k", "v") or "q,k,v".
    """

    _operator = "attention_backward"
    _config_type = AttentionBackwardConfig
    _keywords = BACKWARD
    _check_flags = forward_samples.FLAGS
    _returns_tuple = True

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        problem = read_backward_problem(tensors, options)
        return cls._implied_by(problem, out_dtype=tensors["o"].dtype)

    def _call(
        self,
        do: Any,
        q: Any,
        k: Any,
        v: Any,
        o: Any,
        stats: Any,
        offsets_q: Any = None,
        offsets_kv: Any = None,
        *,
        out: Any = None,
        **options: Any,
    ) -> Call:
        operands, offsets = (do, q, k, v, o, stats), (offsets_q, offsets_kv)
        if self._is_varlen_call(offsets, options):
            return backward_call(operands, offsets, out, options, self.wrt)
        return backward_call(operands, None, out, without_hints(options), self.wrt)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        self._check(read_backward_problem(tensors, options))
        require_same(self.out_dtype, tensors["o"].dtype.name, "out_dtype")
        return self._gradients(tensors)

    def _candidates(self, target: Target) -> list[AttentionBackwardConfig]:
        return selection.candidates(self, target)

    def _variants(self, target: Target, config: AttentionBackwardConfig | None) -> list[Variant]:
        return lowering.reachable(self, selection.choose(self, config or _DEFAULTS, target), target)

    def _lower(
        self,
        tensors: Tensors,
        options: Options,
        target: Target,
        config: AttentionBackwardConfig | None,
    ) -> Program:
        passes = selection.choose(self, config or _DEFAULTS, target)
        problem = read_backward_problem(tensors, options)
        return lowering.Lowering(self, problem, target).lower(passes)

    def _typical_call(self) -> tuple[Tensors, Options]:
        tensors = dict(forward_samples.typical_tensors(self))
        del tensors["out"]
        shape, rows = result_shapes(tensors["q"].shape, tensors["v"].shape, self.packed)
        tensors |= {x: Tensor.dense(x, parse_dtype(self.out_dtype), shape) for x in ("o", "do")}
        tensors["stats"] = Tensor.dense("stats", FP32, rows)
        return tensors | {each.buffer: each for each in self._gradients(tensors)}, Options()

    def _samples(self, rng: np.random.Generator, **flags: Any) -> Iterator[Sample]:
        return samples.backward_samples(self, rng, **flags)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return reference.backward_reference(self._wanted, self._constants | sample.arguments)

    def _gradients(self, tensors: Tensors) -> list[Tensor]:
        operands = {gradient_name(name): tensors[array] for name, array in self._wanted.items()}
        return [
            Tensor.dense(name, x.dtype, x.shape, x.meaningful_order) for name, x in operands.items()
        ]
