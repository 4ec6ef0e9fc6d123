"""What attention computes: `AttentionSpec`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nvrtc_kernels.core.dtypes import FP32, parse_dtype
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.attention import reference, samples
from nvrtc_kernels.ops.attention.base import AttentionBase
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.forward import lowering, selection
from nvrtc_kernels.ops.attention.forward.launches import plan_launches
from nvrtc_kernels.ops.attention.forward.variant import variant
from nvrtc_kernels.ops.attention.options import (
    ATTENTION,
    attention_call,
    varlen_call,
    without_hints,
)
from nvrtc_kernels.ops.attention.problem import read_problem, result_shapes


@dataclass(frozen=True)
class AttentionSpec(AttentionBase):
    """softmax(scale * q @ k.T + bias) @ v.

    An extent is a number, a range, or None for any. `window` and `dropout` say whether a call may
    give those. `softcap` and `mask_tensor` say whether every call gives one, and `bias`,
    `alibi_slopes` and `sinks` are the dtypes of those, if there are any. `inputs` declares what the
    expressions `score` and `mask` read, as {"doc": "int32[:,:]"}. Every kernel takes any scale,
    alignment and lengths, and can return stats and amax, so the spec says nothing of those.

    With `page_size`, K and V are paged, and `seq_kv` is the most that a row of the table holds.
    `packed` is for `attention_varlen`; then `seq_q`, and an unpaged `seq_kv`, count all tokens.

    With `latent`, v is a view of k's first columns, and each key is read once.

    `causal`, `precision` and `batch_invariant` are as in `attention`.
    `dtype` is q's, and by default also `dtype_kv` and `out_dtype`; the result of FP8 is bf16. With
    `mx` the FP8 operands are MXFP8. Without, they may have a scale for each head.
    """

    _operator = "attention"
    _config_type = AttentionConfig
    _keywords = ATTENTION
    _check_flags = samples.FLAGS

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        return cls._implied_by(read_problem(tensors, options))

    def _call(
        self,
        q: Any,
        k: Any,
        v: Any,
        offsets_q: Any = None,
        offsets_kv: Any = None,
        *,
        out: Any = None,
        **options: Any,
    ) -> Call:
        if self._is_varlen_call((offsets_q, offsets_kv), options):
            return varlen_call((q, k, v, offsets_q, offsets_kv), out, options)
        return attention_call(q, k, v, out, without_hints(options))

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        self._check(read_problem(tensors, options))
        q, stats, amax = tensors["q"], tensors.get("stats"), tensors.get("amax")
        shape, rows = result_shapes(q.shape, tensors["v"].shape, self.packed)
        results = [Tensor.dense("out", parse_dtype(self.out_dtype), shape, q.meaningful_order)]
        if options.get("return_stats"):
            as_column = stats and stats.rank == 4 and not self.packed
            results.append(Tensor.dense("stats", FP32, (*rows, 1) if as_column else rows))
        if options.get("return_amax"):
            amax_shape = amax.shape if amax and amax.size == 1 else ()
            results.append(Tensor.dense("amax", FP32, amax_shape))
        return results

    def _candidates(self, target: Target) -> list[AttentionConfig]:
        return selection.candidates(self, target)

    def _variants(self, target: Target, config: AttentionConfig | None) -> list[Variant]:
        kernels = selection.reachable(self, config or AttentionConfig(), target)
        helpers = (x for each in kernels for x in lowering.helpers(each, *self._dtypes))
        return list(dict.fromkeys([*map(variant, kernels), *helpers]))

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: AttentionConfig | None
    ) -> Program:
        problem, config = read_problem(tensors, options), config or AttentionConfig()
        launches = plan_launches(self, config, problem, target)
        return lowering.lower(problem, self._formulas, launches, target)

    def _typical_call(self) -> tuple[Tensors, Options]:
        return samples.typical_tensors(self), Options()  # scales would change no step

    def _samples(self, rng: np.random.Generator, **flags: Any) -> Iterator[Sample]:
        return samples.attention_samples(self, rng, **flags)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        given = self._constants | {"result_scale": sample.result_scale}
        dtype = parse_dtype(self.out_dtype).numpy
        return reference.attention_reference(dtype, **given | sample.arguments)
