"""Rewrites a tree to take fewer instructions, as a compiler's fast-math mode would.

Each float is followed as `scale * term + shift`, so that constants gather and products fuse into
additions. Results move by a few roundings. A user's own expression is never rewritten.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from nvrtc_kernels.core.expressions.tree import (
    Applied,
    Constant,
    Conversion,
    Expression,
    Kind,
    apply,
    constant,
    with_children,
)

_MOST_FACTORS = 4  # of a power that is written out
_SAFE_SCALES = 2.0**-20, 2.0**20  # outside these, moving a constant might make a term overflow


class _Affine(NamedTuple):
    term: Expression | None  # None for a constant
    scale: float = 1
    shift: float = 0

    def times(self, factor: float) -> "_Affine":
        scale = self.scale * factor
        if self.term is None:
            return _Affine(None, shift=self.shift * factor)
        if not _SAFE_SCALES[0] <= abs(scale) <= _SAFE_SCALES[1]:
            return _Affine(apply("*", self.tree, float(factor)))
        if self.shift and abs(math.frexp(factor)[0]) != 0.5:  # a difference must stay exact
            return _Affine(self.tree, factor)
        scale = math.copysign(1, scale) if math.isclose(abs(scale), 1, rel_tol=1e-15) else scale
        return _Affine(self.term, scale, self.shift * factor)

    @property
    def unshifted(self) -> "_Affine":
        return _Affine(self.tree) if self.shift or self.term is None else self

    @property
    def tree(self) -> Expression:
        if self.term is None:
            return constant(float(self.shift))
        if self.shift:
            return _plus(_Affine(self.term, self.scale), constant(float(self.shift)))
        if abs(self.scale) == 1:
            return self.term if self.scale == 1 else apply("negate", self.term)
        return apply("*", self.term, float(self.scale))


def simplified(trees: Sequence[Expression]) -> list[Expression]:
    @cache
    def follow(node: Expression) -> _Affine:
        match node:
            case Constant(value, Kind.FLOAT) | Conversion(Constant(value), Kind.FLOAT):
                return _Affine(None, shift=float(value))
            case Applied(kind=Kind.FLOAT) if node.operation in _RULES:
                return _RULES[node.operation](*map(follow, node.operands))
        return _Affine(with_children(node, lambda child: follow(child).tree))

    return [follow(tree).tree for tree in trees]


def _plus(x: _Affine, addend: Expression) -> Expression:
    """`x` has no shift."""
    assert x.term
    if abs(x.scale) != 1:
        return apply("fma", x.term, float(x.scale), addend)
    match x.term:
        case Applied("*", (first, second)):
            return apply("fma", first if x.scale == 1 else apply("negate", first), second, addend)
    return apply("+", x.term, addend) if x.scale == 1 else apply("-", addend, x.term)


def _add(x: _Affine, y: _Affine) -> _Affine:
    if x.term is None or y.term is None:
        x, y = (y, x) if x.term is None else (x, y)
        x = x.unshifted if x.term else x
        return _without_cancellation(x._replace(shift=x.shift + y.shift))
    x, y = x.unshifted, y.unshifted
    if x.scale != y.scale and abs(x.scale) != 1 != abs(y.scale):
        # Only a ratio that is exact keeps a difference of equal terms at zero.
        return _Affine(_plus(x, y.tree))
    scale = x.scale if x.scale == y.scale else 1
    x, y = x._replace(scale=x.scale / scale), y._replace(scale=y.scale / scale)
    is_fused = abs(y.scale) != 1 or (x.scale == 1 and not _is_product(x.term))
    return _Affine(_plus(y, x.tree) if is_fused else _plus(x, y.tree), scale)


def _is_product(term: Expression | None) -> bool:
    return isinstance(term, Applied) and term.operation == "*"


def _without_cancellation(x: _Affine) -> _Affine:
    """1 + tanh(u), 1 + erf(u) and 1 - tanh(u) ** 2 have forms that are faster and more accurate."""
    if not x.shift or abs(x.scale) != abs(x.shift):
        return x
    sign = x.scale / x.shift
    match x.term:
        case Applied("tanh", (u,)):
            return _Affine(apply("sigmoid", _rescaled(u, 2 * sign)), 2 * x.shift)
        case Applied("erf", (u,)):
            return _Affine(apply("ndtr", _rescaled(u, math.sqrt(2) * sign)), 2 * x.shift)
        case Applied("*", (Applied("tanh", (u,)) as first, second)) if first == second and sign < 0:
            share = apply("sigmoid", _rescaled(u, 2))
            return _Affine(apply("fma", apply("negate", share), share, share), 4 * x.shift)
    return x


def _rescaled(tree: Expression, factor: float) -> Expression:
    match tree:
        case Applied("*", (term, Constant(scale))):
            return _Affine(term, scale).times(factor).tree
        case Applied("negate", (term,)):
            return _Affine(term, -1).times(factor).tree
    return _Affine(tree).times(factor).tree


def _multiply(x: _Affine, y: _Affine) -> _Affine:
    if x.term is None or y.term is None:
        return y.times(x.shift) if x.term is None else x.times(y.shift)
    x, y = x.unshifted, y.unshifted
    assert x.term
    assert y.term
    return _Affine(apply("*", x.term, y.term)).times(x.scale * y.scale)


def _divide(x: _Affine, y: _Affine) -> _Affine:
    match y:
        case _Affine(None, _, divisor) if _SAFE_SCALES[0] <= abs(divisor) <= _SAFE_SCALES[1]:
            return x.times(1 / divisor)
        case _Affine(Applied("exp2", (u,)), 1, 1):
            return _multiply(x, _Affine(apply("sigmoid", _rescaled(u, -math.log(2)))))
    return _Affine(apply("/", x.tree, y.tree))


def _power(base: _Affine, exponent: _Affine) -> _Affine:
    if exponent.term is None and exponent.shift in range(1, _MOST_FACTORS + 1):
        return reduce(_multiply, [base] * int(exponent.shift))
    return _Affine(apply("**", base.tree, exponent.tree))


_RULES: dict[str, Callable[..., _Affine]] = {
    "+": _add,
    "-": lambda x, y: _add(x, y.times(-1)),
    "negate": lambda x: x.times(-1),
    "*": _multiply,
    "/": _divide,
    "**": _power,
    "exp": lambda x: _Affine(apply("exp2", x.times(math.log2(math.e)).tree)),
}
