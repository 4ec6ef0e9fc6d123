"""What attention computes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, FP32, FP64, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.binding import require_declared, require_reach, require_shapes
from nvrtc_kernels.core.expressions.inputs import InputType, input_types, parse_declarations
from nvrtc_kernels.core.extents import Extent, parse_extent
from nvrtc_kernels.core.fields import (
    PRECISIONS,
    parse_choice,
    parse_count,
    parse_flag,
    parse_supported_dtype,
    require_same,
    require_within,
    settle,
)
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.scaled import Format
from nvrtc_kernels.core.spec import Call, Reference, Sample, Spec, Tensors
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention import choice, lowering, reference, samples
from nvrtc_kernels.ops.attention.arguments import (
    Options,
    Packing,
    sort_arguments,
)
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.kernel import AttentionKernel, variant
from nvrtc_kernels.ops.attention.modifiers import (
    COORDINATES,
    LONGEST_SEQUENCE,
    PER_HEAD,
    Formulas,
    parse_formulas,
)
from nvrtc_kernels.ops.attention.operands import (
    NO_SERVED_BLOCKS,
    Problem,
    read_problem,
    read_scales,
)
from nvrtc_kernels.ops.attention.planning import group_size
from nvrtc_kernels.ops.attention.routes import Route, menu, route_of, routes
from nvrtc_kernels.ops.attention.typical import typical_shape, typical_tensors
from nvrtc_kernels.ops.families import family_for

_EXTENTS = ("batch", "heads", "heads_k", "heads_v", "seq_q", "seq_kv")
_FLOATS = (FP16, BF16, FP32)
_OPTIONAL_DTYPES = {"bias": _FLOATS, **dict.fromkeys(PER_HEAD, (*_FLOATS, FP64))}
_OPERAND_DTYPES = (FP16, BF16, *FP8)
_FLAGS = ("causal", "window", "softcap", "mask_tensor", "packed")
_LARGEST_PAGE = 1024
_LARGEST_HEAD, _HEAD_MULTIPLE = 256, 8


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """softmax(scale * q @ k.T + bias) @ v.

    An extent is a number, a range, or None for any. `window` says whether a call may give one.
    `softcap` and `mask_tensor` say whether every call gives one, and `bias`, `alibi_slopes` and
    `sinks` are the dtypes of those, if there are any. `inputs` declares what the expressions
    `score` and `mask` read, as {"doc": "int32[:,:]"}. Every kernel takes any scale, alignment and
    lengths, and can return stats and amax, so the spec says nothing of those.

    With `page_size`, K and V are paged, and `seq_kv` is the most that a row of the table holds.
    `packed` is for `attention_varlen`; then `seq_q`, and an unpaged `seq_kv`, count all tokens.

    `dtype` is q's, and by default also `dtype_kv` and `out_dtype`; the result of FP8 is bf16. With
    `mx` the FP8 operands are MXFP8. Without, they may have a scale for each head.
    """

    head_dim: int
    _: KW_ONLY
    head_dim_v: Any = None
    dtype: Any = "bf16"
    dtype_kv: Any = None
    out_dtype: Any = None
    mx: bool = False
    precision: str = "accurate"
    causal: bool = False
    window: bool = False
    bias: Any = None
    softcap: bool = False
    alibi_slopes: Any = None
    sinks: Any = None
    score: str | None = None
    mask: str | None = None
    mask_tensor: bool = False
    page_size: int | None = None
    packed: bool = False
    inputs: Any = field(default=(), metadata={"in_table": dict})
    batch: Extent = None
    heads: Extent = None
    heads_k: Extent = None
    heads_v: Extent = None
    seq_q: Extent = None
    seq_kv: Extent = None

    _operator = "attention"
    _config_type = AttentionConfig
    _extents = _EXTENTS

    def __post_init__(self) -> None:
        dtype = parse_supported_dtype(self.dtype, "dtype", _OPERAND_DTYPES)
        given_kv = dtype if self.dtype_kv is None else self.dtype_kv
        dtype_kv = parse_supported_dtype(given_kv, "dtype_kv", _OPERAND_DTYPES)
        mx = parse_flag(self.mx, "mx")
        _require_compatible(dtype, dtype_kv, mx)
        precision = parse_choice(self.precision, "precision", PRECISIONS)
        usual = BF16 if dtype in FP8 else dtype
        out_dtype = usual if self.out_dtype is None else self.out_dtype
        head_dim_v = self.head_dim if self.head_dim_v is None else self.head_dim_v
        settle(
            self,
            head_dim=_parse_head_size(self.head_dim, "head_dim"),
            head_dim_v=_parse_head_size(head_dim_v, "head_dim_v"),
            dtype=dtype.name,
            out_dtype=parse_supported_dtype(out_dtype, "out_dtype", (*_FLOATS, *FP8)).name,
            dtype_kv=None if dtype_kv is dtype else dtype_kv.name,
            mx=mx,
            precision=precision if dtype in FP8 and not mx else "accurate",
            page_size=None if self.page_size is None else _parse_page_size(self.page_size),
            **{name: parse_flag(getattr(self, name), name) for name in _FLAGS},
            inputs=parse_declarations(self.inputs, tuple(COORDINATES)),
            **{name: parse_extent(getattr(self, name), name) for name in _EXTENTS[:4]},
            **{n: parse_extent(getattr(self, n), n, LONGEST_SEQUENCE) for n in _EXTENTS[4:]},
        )
        for name, dtypes in _OPTIONAL_DTYPES.items():
            if (given := getattr(self, name)) is not None:
                settle(self, **{name: parse_supported_dtype(given, name, dtypes).name})
        settle(self, **{each.text.field: each.text.text for each in self._formulas.given})
        if self.inputs and not self._formulas.given:
            raise SpecError(
                f"inputs has {list(dict(self.inputs))}, but no score or mask uses them."
            )
        if self.mask and self.mask_tensor:
            raise SpecError("mask and mask_tensor are both set. Read the tensor as an input.")
        if self.mx and (self.packed or self.page_size):
            raise UnsupportedError(NO_SERVED_BLOCKS)
        if self.packed and (self.bias or self.mask_tensor):
            raise UnsupportedError(
                "A tensor as bias or mask has no kernel over packed sequences. Index it in an "
                "expression, as in score='s + bias[b, h, i, j]'."
            )
        for name in ("heads_k", "heads_v"):
            shared = getattr(self, name)
            exact = isinstance(self.heads, int) and isinstance(shared, int)
            if exact and self.heads and (shared == 0 or self.heads % shared):
                raise SpecError(
                    f"q has {self.heads} heads and {name[-1]} has {shared}. Make {name} a divisor "
                    "of heads, and check that heads are the second axis."
                )

    def _candidates(self, target: Target) -> list[AttentionConfig]:
        shape = typical_shape(self)
        route = route_of(self, shape, can_stage=True)
        kernels = menu(self, route, None, target)
        ranked = [*choice.rank(kernels, shape, target), *choice.long_shots(kernels, target)]
        runnable = [each.config for each in ranked if self._runs(target, each, route)]
        return runnable or [AttentionConfig(family=family_for(None, target))]

    def _variants(self, target: Target, config: AttentionConfig | None) -> list[Variant]:
        shape, kernels = typical_shape(self), []
        exact = all(isinstance(n, int) for n in (self.batch, self.heads, self.seq_q, self.seq_kv))
        for route in routes(self):
            listed = menu(self, route, config, target)
            ranked = choice.rank(listed, shape, target)
            if exact and route is not Route.PLANNED:
                chosen = {choice.rank(listed, shape, card)[0] for card in every_card(target)}
                ranked = [each for each in ranked if each in chosen]
            kernels += ranked
        variants = [variant(each) for each in kernels]
        variants += [x for each in kernels for x in lowering.helpers(each, *self._dtypes)]
        return list(dict.fromkeys(variants))

    def _call(
        self,
        q: Any,
        k: Any,
        v: Any,
        offsets_q: Any = None,
        offsets_kv: Any = None,
        *,
        max_len_q: Any = None,
        max_len_kv: Any = None,
        scale: Any = None,
        align: Any = None,
        window: Any = None,
        seq_len_q: Any = None,
        seq_len_kv: Any = None,
        start_kv: Any = None,
        bias: Any = None,
        softcap: Any = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        mask: Any = None,
        inputs: Any = None,
        page_table: Any = None,
        return_stats: Any = False,
        return_amax: Any = False,
        out: Any = None,
    ) -> Call:
        if isinstance(mask, str):
            raise SpecError("mask is an expression, but a plan has its spec's. Give it there.")
        packing = Packing(offsets_q, offsets_kv, max_len_q, max_len_kv)
        return sort_arguments(
            *(q, k, v, scale, self.causal, align, window, seq_len_q, seq_len_kv, start_kv, bias),
            *(softcap, alibi_slopes, sinks, None, mask, inputs, page_table),
            *(self.precision, return_stats, return_amax, out, None),
            packing if self.packed or any(each is not None for each in packing) else None,
        )

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        problem = read_problem(tensors)
        for name in (*_EXTENTS, "head_dim", "head_dim_v"):
            require_within(getattr(self, name), getattr(problem, name), name)
        for name in ("page_size", "packed"):
            require_same(getattr(self, name), getattr(problem, name), name)
        require_same(self.dtype, problem.dtype.name, "dtype")
        require_same(self.dtype_kv or self.dtype, problem.dtype_kv.name, "dtype_kv")
        require_same(self.mx, read_scales(tensors, options.formats).mx, "mx")
        for name in _OPTIONAL_DTYPES:
            given = tensors.get(name)
            require_same(getattr(self, name), given and given.dtype.name, name)
        require_same(self.softcap, options.softcap, "softcap")
        require_same(self.mask_tensor, "mask" in tensors, "mask_tensor")
        require_declared(self.inputs, options.inputs, tensors, COORDINATES)
        for formula in self._formulas.given:
            require_shapes(formula, tensors, problem.score_shape, COORDINATES)
            require_reach(formula, tensors, _known_extents(problem, tensors))
        require_same(self.window, options.window or self.window, "window")
        AttentionSpec(**vars(problem))  # for its refusals, which an open extent would let pass
        names_delta = any("delta" in each.text.uses() for each in self._formulas.given)
        uses_diagonal = self.causal or options.window or self.alibi_slopes or names_delta
        if uses_diagonal and not options.align_is_given:
            _require_square(problem)
        q = tensors["q"]
        shape = (*q.shape[:-1], problem.head_dim_v)
        results = [Tensor.dense("out", parse_dtype(self.out_dtype), shape, q.meaningful_order)]
        if options.return_stats:
            rows = problem.score_shape[self.packed : 3]
            as_column = "stats" in tensors and tensors["stats"].rank == 4 and not self.packed
            results.append(Tensor.dense("stats", FP32, (*rows, 1) if as_column else rows))
        if options.return_amax:
            given = tensors.get("amax")
            results.append(
                Tensor.dense("amax", FP32, given.shape if given and given.size == 1 else ())
            )
        return results

    def _result_format(self, options: Options) -> Format | None:
        return dict(options.formats).get("out")

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        problem = read_problem(tensors)
        return {name: getattr(problem, name) for name in _EXTENTS}

    def _typical_call(self) -> tuple[Tensors, Options]:
        return typical_tensors(self), Options()  # scales would change no step

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: AttentionConfig | None
    ) -> Program:
        problem = read_problem(tensors)
        scales = read_scales(tensors, options.formats)
        queries = problem.seq_q
        if self.packed:  # as many tokens as sequences are taken to be one each
            guess = 1 if queries <= problem.batch else queries
            queries = min(queries, guess if options.longest_q is None else options.longest_q)
        group = group_size(problem, scales) if problem.heads else 1
        shape = choice.Shape(problem.batch * problem.heads, queries, problem.seq_kv, group)
        route = route_of(self, shape, lowering.bias_can_be_staged(tensors, problem))
        kernel = choice.rank(menu(self, route, config, target), shape, target)[0]
        split_kv = config.split_kv if config else None
        return lowering.lower(tensors, problem, scales, self._formulas, kernel, split_kv, target)

    def _samples(self, rng: np.random.Generator, **options: Any) -> Iterator[Sample]:
        return samples.attention_samples(self, rng, **options)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        out_dtype = parse_dtype(self.out_dtype).numpy
        extras: dict[str, Any] = {"result_scale": sample.result_scale, "formulas": self._formulas}
        return reference.attention_reference(out_dtype, self.causal, **extras | sample.arguments)

    @cached_property
    def _input_types(self) -> dict[str, InputType]:
        return input_types(self.inputs, tuple(COORDINATES))

    @cached_property
    def _formulas(self) -> Formulas:
        return parse_formulas(self.score, self.mask, self._input_types)

    @property
    def _dtypes(self) -> list[DType]:
        return [parse_dtype(name) for name in (self.dtype, self.dtype_kv or self.dtype)]

    def _runs(self, target: Target, kernel: AttentionKernel, route: Route) -> bool:
        """Whether its config is accepted, and leads back to it."""
        with suppress(SpecError):
            return menu(self, route, kernel.config, target) == (kernel,)
        return False


def _known_extents(problem: Problem, tensors: Tensors) -> dict[str, int]:
    """Of the coordinates. Where lengths or offsets are given, only the device knows the rest."""
    extents = {"b": problem.batch, "h": problem.heads}
    for name, side in (("i", "q"), ("j", "kv")):
        if not problem.packed and f"seq_len_{side}" not in tensors:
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


def _parse_page_size(given: Any) -> int:
    size = parse_count(given, "page_size")
    if size > _LARGEST_PAGE or size.bit_count() > 1:
        raise SpecError(
            f"page_size is {size}. Use a power of two up to {_LARGEST_PAGE:,}, as the third axis "
            "of k and v; a pool of (pages, page size, heads, head size) is given transposed."
        )
    return size


def _require_compatible(dtype: DType, dtype_kv: DType, mx: bool) -> None:
    pair = f"q is {dtype}, and k and v are {dtype_kv}"
    if dtype_kv not in FP8 and dtype is not dtype_kv:
        raise SpecError(f"{pair}. Cast them to one dtype.")
    if mx and dtype_kv not in FP8:
        raise SpecError(f"mx is set, but {pair}. Set dtype to 'e4m3' or 'e5m2'.")
    if mx and dtype is FP16:
        raise UnsupportedError(f"{pair} in MXFP8, whose range fp16 lacks. Cast q to bf16.")


def _parse_head_size(given: Any, field: str) -> int:
    size = parse_count(given, field)
    if size > _LARGEST_HEAD or size % _HEAD_MULTIPLE:
        raise UnsupportedError(
            f"{field} is {size}, which has no kernel. Use a multiple of {_HEAD_MULTIPLE} up to "
            f"{_LARGEST_HEAD}; padding with zeros changes no result but the default scale."
        )
    return size
