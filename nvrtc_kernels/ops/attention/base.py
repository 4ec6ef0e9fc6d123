"""What the specs of attention and of its gradient share: which calls lie within them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions import binding
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.fields import require_same
from nvrtc_kernels.core.options import Constant, Options
from nvrtc_kernels.core.tensor import Tensors
from nvrtc_kernels.ops.attention.expressions import COORDINATES
from nvrtc_kernels.ops.attention.fields import AttentionFields, can_be_latent, require_divisors
from nvrtc_kernels.ops.attention.options import ATTENTION
from nvrtc_kernels.ops.attention.problem import Problem, read_problem


@dataclass(frozen=True)
class AttentionBase(AttentionFields):
    _extents = ("batch", "heads", "heads_k", "heads_v", "seq_q", "seq_kv")
    _layer_extents = ("heads", "heads_k", "heads_v")

    @classmethod
    def _implied_by(cls, problem: Problem, **own: Any) -> Iterator[Self]:
        tensors, options = problem.tensors, problem.options
        fields = problem.spec_fields | cls._keywords.implied(tensors, options) | own
        texts = [read_text(fields[x], x) for x in ("score", "mask") if fields[x] is not None]
        given, shape = options.get("inputs", ()), problem.score_shape
        is_latent = problem.values_lie_in_keys and can_be_latent(
            problem.head_dim, problem.head_dim_v, problem.mx
        )
        for latent in dict.fromkeys((is_latent, False)):
            for inputs in binding.implied_declarations(texts, given, tensors, shape, COORDINATES):
                yield cls._shared(**fields, mx=problem.mx, latent=latent, inputs=inputs)

    def _is_varlen_call(self, offsets: tuple[Any, Any], options: Mapping[str, Any]) -> bool:
        """Of a plan's call. This also refuses the options that a plan takes from its spec."""
        if isinstance(self._keywords.for_plan(options).get("mask"), str):
            raise SpecError("mask is an expression, but a plan has its spec's. Give it there.")
        hints = options.get("max_len_q"), options.get("max_len_kv")
        return self.packed or any(each is not None for each in (*offsets, *hints))

    @property
    def _constants(self) -> dict[str, Any]:
        """What a reference takes, beside a sample's arguments."""
        names = (name for name, option in ATTENTION.items() if type(option) is Constant)
        return {name: getattr(self, name) for name in names} | {"formulas": self._formulas}

    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        problem = read_problem(tensors, Options())
        return {name: getattr(problem, name) for name in self._extents}

    def _check(self, problem: Problem) -> None:
        tensors, options = problem.tensors, problem.options
        sizes = (*self._extents, "head_dim", "head_dim_v")
        self._require_within({name: getattr(problem, name) for name in sizes})
        for name in ("page_size", "packed"):
            require_same(getattr(self, name), getattr(problem, name), name)
        require_same(self.dtype, problem.dtype.name, "dtype")
        require_same(self.dtype_kv or self.dtype, problem.dtype_kv.name, "dtype_kv")
        require_same(self.mx, problem.mx, "mx")
        if self.latent and tensors["v"].size and not problem.values_lie_in_keys:
            raise SpecError(
                f"The spec is latent, but v is not a view of k. Give k[..., :{self.head_dim_v}]."
            )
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
