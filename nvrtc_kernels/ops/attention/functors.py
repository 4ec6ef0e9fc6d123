"""What attention's options do to the scores and the mask, as expressions that kernels compile."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from nvrtc_kernels.core.dtypes import BOOL, FP32, DType, parse_dtype
from nvrtc_kernels.core.expressions.binding import declare_input
from nvrtc_kernels.core.expressions.derivative import derivative
from nvrtc_kernels.core.expressions.inputs import InputType
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, Variable, apply, convert
from nvrtc_kernels.core.params import FLOAT, LONG, UINT, ParamType, pointer_to
from nvrtc_kernels.ops.attention import masks
from nvrtc_kernels.ops.attention.expressions import NAMES, POSITIONS, SCORE, Formulas
from nvrtc_kernels.ops.attention.options import OPEN_SIDE

Reads = tuple[tuple[str, InputType], ...]  # by parameter

_START_KV = Variable("at.start_kv", Kind.INT, POSITIONS)
_LEFT, _RIGHT = (Variable(name, Kind.INT, (0, OPEN_SIDE)) for name in ("p.left", "p.right"))
_STAGED = Variable("staged", Kind.FLOAT)
_DIAGONAL, _J = apply("+", NAMES["i"], NAMES["delta"]), NAMES["j"]
_DROPOUT_PARAMS = {
    "seed": pointer_to("const long long"),
    **dict.fromkeys(("seed_stride", "seed_value"), LONG),
    "dropout_threshold": UINT,
    "keep_share": FLOAT,
}


@dataclass(frozen=True)
class Functors:
    """As a kernel knows them, so without the caller's names for the inputs."""

    first_key: Expression  # that query i sees
    end_key: Expression
    user_mask: Expression | None  # within those. With one, the kernel is block-sparse.
    scores: tuple[Expression, ...] = ()  # each is the next one's s
    sink: Expression | None = None
    reads: Reads = ()
    features: tuple[str, ...] = ()  # the options that they come from

    @cached_property
    def mask(self) -> Expression:
        within = apply("&", apply("<=", self.first_key, _J), apply("<", _J, self.end_key))
        return apply("&", within, self.user_mask) if self.user_mask else within

    @cached_property
    def hoisted_mask(self) -> masks.HoistedMask:
        return masks.hoist_terms(self.mask)

    @property
    def mask_range(self) -> str:
        return masks.range_cpp(self.mask)

    @cached_property
    def reads_by_key(self) -> bool:
        return any(map(masks.reads_by_key, (self.hoisted_mask.rest, *self.scores)))

    @property
    def has_score(self) -> bool:
        return "softcap" in self.features or bool(self.scores)

    @property
    def has_dropout(self) -> bool:
        return "dropout" in self.features

    @cached_property
    def slopes(self) -> tuple[Expression, ...]:
        """The derivative of each score by its s."""
        return tuple(derivative(score, SCORE) for score in self.scores)

    @property
    def is_plain(self) -> bool:
        """Whether they take few registers, apart from a bias."""
        return set(self.features) <= {"causal", "window", "bias", "sinks"}

    @property
    def params(self) -> dict[str, ParamType]:
        params = {k: x for read in self.reads for k, x in declare_input(*read, FP32).items()}
        return params | _DROPOUT_PARAMS if self.has_dropout else params

    @property
    def only_mask(self) -> "Functors":
        reads = tuple((param, used) for param, used in self.reads if param.startswith("mask"))
        return replace(self, scores=(), sink=None, reads=reads, features=())


def functors(fields: dict[str, Any], formulas: Formulas, stages_bias: bool) -> Functors:
    """`fields` are those of a spec's that come from the options."""
    trees = {"score": formulas.score and formulas.score.tree}
    trees["mask"] = formulas.mask and formulas.mask.tree
    inputs = tuple((use.param, use.type) for formula in formulas.given for use in formula.uses)
    unused = ("inputs", "precision", "batch_invariant", "out_dtype")
    given = tuple((name, x) for name, x in (fields | trees).items() if x and name not in unused)
    return _functors(given, inputs, stages_bias)


@cache
def _functors(fields: tuple[tuple[str, Any], ...], inputs: Reads, stages_bias: bool) -> Functors:
    given, reads = dict(fields), {}

    def number(name: str) -> Expression:
        reads[name] = InputType(FP32)
        return Variable(f"p.{name}", Kind.FLOAT)

    def element(name: str, axes: str, dtype: DType | None = None) -> Expression:
        reads[name] = used = InputType(dtype or parse_dtype(given[name]), tuple(axes))
        return Element(name, used.dtype, tuple(NAMES[axis] for axis in axes))

    first: Expression = _START_KV
    end: Expression = NAMES["len_kv"]
    if "window" in given:
        first = apply("max", first, apply("-", _DIAGONAL, _LEFT))
    if "window" in given or "causal" in given:
        last = _DIAGONAL if "causal" in given else apply("+", _DIAGONAL, _RIGHT)
        end = apply("min", end, apply("+", last, 1))

    scores = []
    if "softcap" in given:
        number("softcap")  # the template applies it first, by the GPU's approximate tanh
    reads |= inputs
    if "score" in given:
        scores.append(convert(given["score"], Kind.FLOAT))
    if "bias" in given:  # its parameters depend on how the kernel loads it, so it is no `read`
        bias = Element("bias", parse_dtype(given["bias"]), tuple(NAMES[axis] for axis in "bhij"))
        scores.append(apply("+", SCORE, _STAGED if stages_bias else bias))
    if "alibi_slopes" in given:
        distance = apply("abs", apply("-", _DIAGONAL, _J))
        scores.append(apply("-", SCORE, apply("*", element("alibi_slopes", "bh"), distance)))
    sink = element("sinks", "bh") if "sinks" in given else None

    mask = convert(given["mask"], Kind.BOOL) if "mask" in given else None
    if "mask_tensor" in given:
        mask = element("mask", "bhij", BOOL)
    return Functors(first, end, mask, tuple(scores), sink, tuple(reads.items()), tuple(given))
