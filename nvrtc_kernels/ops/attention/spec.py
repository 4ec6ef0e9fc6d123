"""What attention computes: `AttentionSpec`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nvrtc_kernels.core.dtypes import FP32, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions import binding
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.fields import require_same
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Constant, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.attention import reference, samples
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.expressions import COORDINATES
from nvrtc_kernels.ops.attention.fields import AttentionFields, require_divisors
from nvrtc_kernels.ops.attention.forward import lowering, selection
from nvrtc_kernels.ops.attention.forward.variant import variant
from nvrtc_kernels.ops.attention.options import ATTENTION, attention_call, varlen_call
from nvrtc_kernels.ops.attention.problem import Problem, read_problem, result_shapes


@dataclass(frozen=True)
class AttentionSpec(AttentionFields):
    """softmax(scale * q @ k.T + bias) @ v.

    An extent is a number, a range, or None for any. `window` says whether a call may give one.
    `softcap` and `mask_tensor` say whether every call gives one, and `bias`, `alibi_slopes` and
    `sinks` are the dtypes of those, if there are any. `inputs` declares what the expressions
    `score` and `mask` read, as {"doc": "int32[:,:]"}. Every kernel takes any scale, alignment and
    lengths, and can return stats and amax, so the spec says nothing of those.

    With `page_size`, K and V are paged, and `seq_kv` is the most that a row of the table holds.
    `packed` is for `attention_varlen`; then `seq_q`, and an unpaged `seq_kv`, count all tokens.

    `causal` and `precision` are as in `attention`.
    `dtype` is q's, and by default also `dtype_kv` and `out_dtype`; the result of FP8 is bf16. With
    `mx` the FP8 operands are MXFP8. Without, they may have a scale for each head.
    """

    _operator = "attention"
    _config_type = AttentionConfig
    _keywords = ATTENTION
    _check_flags = samples.FLAGS
    _extents = ("batch", "heads", "heads_k", "heads_v", "seq_q", "seq_kv")
    _layer_extents = ("heads", "heads_k", "heads_v")

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        problem = read_problem(tensors, options)
        fields = problem.spec_fields | ATTENTION.implied(tensors, options)
        texts = [read_text(fields[x], x) for x in ("score", "mask") if fields[x] is not None]
        given, shape = options.get("inputs", ()), problem.score_shape
        for inputs in binding.implied_declarations(texts, given, tensors, shape, COORDINATES):
            yield cls._shared(**fields, mx=problem.mx, inputs=inputs)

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
        if isinstance(ATTENTION.for_plan(options).get("mask"), str):
            raise SpecError("mask is an expression, but a plan has its spec's. Give it there.")
        hints = [options.pop(name, None) for name in ("max_len_q", "max_len_kv")]
        if not self.packed and all(each is None for each in (offsets_q, offsets_kv, *hints)):
            return attention_call(q, k, v, out, options)
        options["max_len_q"], options["max_len_kv"] = hints
        return varlen_call((q, k, v, offsets_q, offsets_kv), out, options)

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

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        problem = read_problem(tensors, Options())
        return {name: getattr(problem, name) for name in self._extents}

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
        kernel = selection.choose(self, config, problem, target)
        return lowering.lower(problem, self._formulas, kernel, config.split_kv, target)

    def _typical_call(self) -> tuple[Tensors, Options]:
        return samples.typical_tensors(self), Options()  # scales would change no step

    def _samples(self, rng: np.random.Generator, **flags: Any) -> Iterator[Sample]:
        return samples.attention_samples(self, rng, **flags)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        given = {name: getattr(self, name) for name, x in ATTENTION.items() if type(x) is Constant}
        given |= {"result_scale": sample.result_scale, "formulas": self._formulas}
        dtype = parse_dtype(self.out_dtype).numpy
        return reference.attention_reference(dtype, **given | sample.arguments)

    def _check(self, problem: Problem) -> None:
        tensors, options = problem.tensors, problem.options
        sizes = (*self._extents, "head_dim", "head_dim_v")
        self._require_within({name: getattr(problem, name) for name in sizes})
        for name in ("page_size", "packed"):
            require_same(getattr(self, name), getattr(problem, name), name)
        require_same(self.dtype, problem.dtype.name, "dtype")
        require_same(self.dtype_kv or self.dtype, problem.dtype_kv.name, "dtype_kv")
        require_same(self.mx, problem.mx, "mx")
        ATTENTION.require(self, tensors, options)
        binding.require_declared(self.inputs, options.get("inputs", ()), tensors, COORDINATES)
        for formula in self._formulas.given:
            binding.require_shapes(formula, tensors, problem.score_shape, COORDINATES)
            binding.require_reach(formula, tensors, _known_extents(problem))
        require_divisors(problem.heads, problem.heads_k, problem.heads_v)
        names_delta = any("delta" in each.text.uses() for each in self._formulas.given)
        uses_diagonal = self.causal or options.get("window") or self.alibi_slopes or names_delta
        if uses_diagonal and not options.get("align"):
            _require_square(problem)


def _known_extents(problem: Problem) -> dict[str, int]:
    """Of the coordinates. Where lengths or offsets are given, only the device knows the rest."""
    extents = {"b": problem.batch, "h": problem.heads}
    for name, side in (("i", "q"), ("j", "kv")):
        if not problem.packed and f"seq_len_{side}" not in problem.tensors:
            extents[name] = getattr(problem, f"seq_{side}")
    return extents


def _require_square(problem: Problem) -> None:
    cause = f"There are {problem.seq_q} queries and {problem.seq_kv} keys"
    if problem.packed or problem.page_size:
        cause = "The keys are paged or packed"
    elif problem.seq_q == problem.seq_kv:
        return
    raise SpecError(
        f'{cause}, so the diagonal is ambiguous. Set align="top_left" to pair the first query with '
        'the first key, as PyTorch does, or align="bottom_right" to pair the last ones, as with a '
        "KV cache."
    )
