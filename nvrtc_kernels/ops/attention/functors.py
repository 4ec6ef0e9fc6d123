"""Attention's masks and score changes, as expressions."""

from dataclasses import dataclass
from functools import cache, cached_property

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, Variable, apply, is_long
from nvrtc_kernels.ops.attention import masks
from nvrtc_kernels.ops.attention.modifiers import NAMES, OPEN_SIDE, POSITIONS, SCORE, Modifiers

_START_KV = Variable("at.start_kv", Kind.INT, POSITIONS)
_LEFT, _RIGHT = (Variable(name, Kind.INT, (0, OPEN_SIDE)) for name in ("p.left", "p.right"))
_STAGED = Variable("staged", Kind.FLOAT)


@dataclass(frozen=True)
class Functors:
    first_key: Expression  # that query i sees
    end_key: Expression
    mask: Expression
    scores: tuple[Expression, ...]  # each is the next one's s

    @cached_property
    def split_mask(self) -> masks.SplitMask:
        return masks.split_mask(self.mask)

    @property
    def mask_range(self) -> str:
        return masks.range_cpp(self.mask)

    @cached_property
    def reads_by_key(self) -> bool:
        return any(map(masks.reads_by_key, (self.split_mask.rest, *self.scores)))

    @property
    def mask_is_long(self) -> bool:
        return is_long(self.split_mask.rest)

    @property
    def score_is_long(self) -> bool:
        return any(map(is_long, self.scores))


@cache
def functors(
    causal: bool, window: bool, bias: DType | None, bias_is_staged: bool, modifiers: Modifiers
) -> Functors:
    diagonal, j = apply("+", NAMES["i"], NAMES["delta"]), NAMES["j"]
    first: Expression = _START_KV
    end: Expression = NAMES["len_kv"]
    if window:
        first = apply("max", first, apply("-", diagonal, _LEFT))
    if window or causal:
        last = diagonal if causal else apply("+", diagonal, _RIGHT)
        end = apply("min", end, apply("+", last, 1))
    mask = apply("&", apply("<=", first, j), apply("<", j, end))
    if modifiers.mask:
        mask = apply("&", mask, modifiers.mask)
    scores = [modifiers.score] if modifiers.score else []
    if bias:
        element = Element("bias", bias, tuple(NAMES[axis] for axis in "bhij"))
        scores.append(apply("+", SCORE, _STAGED if bias_is_staged else element))
    if modifiers.slope:
        distance = apply("abs", apply("-", diagonal, j))
        scores.append(apply("-", SCORE, apply("*", modifiers.slope, distance)))
    return Functors(first, end, mask, tuple(scores))
