"""Differentiates a tree. At a kink it takes the value that PyTorch does."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from nvrtc_kernels.core.expressions.tree import Applied, Expression, Kind, apply, constant

Operand = Expression | float

_ZERO, _ONE = constant(0.0), constant(1.0)
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def derivative(node: Expression, leaf: Expression) -> Expression:
    """By a float variable, or by one element of a tensor."""
    if node == leaf:
        return _ONE
    if not isinstance(node, Applied) or node.kind is not Kind.FLOAT:
        return _ZERO
    slopes = [derivative(each, leaf) for each in node.operands]
    if all(each == _ZERO for each in slopes):
        return _ZERO
    if node.operation in _CHOICES:
        return _CHOICES[node.operation](*node.operands, *slopes)
    partials = _PARTIALS[node.operation](node, *node.operands)
    return _sum(*(_product(*pair) for pair in zip(partials, slopes, strict=True)))


def chain_rule(
    terms: Iterable[tuple[Expression, Expression]], leaf: Expression
) -> Expression | None:
    """The leaf's gradient, from some trees and their gradients. None if no tree depends on it."""
    total = _sum(*(_product(gradient, derivative(tree, leaf)) for tree, gradient in terms))
    return None if total == _ZERO else total


def _product(*factors: Operand) -> Expression:
    nodes = [each if isinstance(each, Expression) else constant(float(each)) for each in factors]
    if _ZERO in nodes:
        return _ZERO
    return reduce(lambda x, y: apply("*", x, y), [x for x in nodes if x != _ONE] or [_ONE])


def _sum(*terms: Expression) -> Expression:
    return reduce(lambda x, y: apply("+", x, y), [x for x in terms if x != _ZERO] or [_ZERO])


def _where(operation: str, x: Operand, y: Operand, then: Operand, otherwise: Operand) -> Expression:
    return apply("where", apply(operation, x, y), then, otherwise)


def _complement(x: Operand) -> Expression:
    return apply("-", 1.0, x)


def _bell(x: Expression, rate: float, height: float) -> Expression:
    return _product(height, apply("exp", _product(-rate, x, x)))


def _normal_density(x: Expression) -> Expression:
    return _bell(x, 0.5, (2 * math.pi) ** -0.5)


def _gated(x: Expression, gate: Expression, slope_of_gate: Operand) -> Expression:
    """Of x * sigmoid(gate)."""
    share = apply("sigmoid", gate)
    return _sum(share, _product(share, _complement(share), x, slope_of_gate))


def _of_gelu(x: Expression) -> Expression:
    return _sum(apply("ndtr", x), _product(x, _normal_density(x)))


def _of_gelu_tanh(x: Expression) -> Expression:
    gate = _sum(_product(_GELU_LINEAR, x), _product(_GELU_CUBIC, x, x, x))
    return _gated(x, gate, _sum(constant(_GELU_LINEAR), _product(3 * _GELU_CUBIC, x, x)))


def _of_power(y: Expression, base: Expression, exponent: Expression) -> Sequence[Operand]:
    by_base = _product(exponent, apply("**", base, apply("-", exponent, 1.0)))
    by_exponent = _product(y, apply("log", base))
    return _where("==", exponent, 0.0, 0.0, by_base), _where("==", base, 0.0, 0.0, by_exponent)


def _of_extreme(operation: str) -> Callable[..., Expression]:
    def slope(x: Expression, y: Expression, of_x: Expression, of_y: Expression) -> Expression:
        unless_tied = _where(operation, x, y, of_x, of_y)
        return _where("==", x, y, _product(0.5, _sum(of_x, of_y)), unless_tied)

    return slope


def _of_clip(x: Expression, least: Expression, most: Expression, *slopes: Expression) -> Expression:
    of_x, of_least, of_most = slopes
    return _where(">", apply("max", x, least), most, of_most, _where("<", x, least, of_least, of_x))


# From an operation's result and its operands, its derivative by each of those.
_PARTIALS: dict[str, Callable[..., Sequence[Operand]]] = {
    "+": lambda y, a, b: (1, 1),
    "-": lambda y, a, b: (1, -1),
    "*": lambda y, a, b: (b, a),
    "/": lambda y, a, b: (apply("/", 1.0, b), _product(-1, apply("/", y, b))),
    "//": lambda y, a, b: (0, 0),
    "%": lambda y, a, b: (1, _product(-1, apply("//", a, b))),
    "**": _of_power,
    "negate": lambda y, x: (-1,),
    "abs": lambda y, x: (apply("-", apply(">", x, 0.0), apply("<", x, 0.0)),),
    "exp": lambda y, x: (y,),
    "log": lambda y, x: (apply("/", 1.0, x),),
    "exp2": lambda y, x: (_product(math.log(2), y),),
    "log1p": lambda y, x: (apply("/", 1.0, _sum(_ONE, x)),),
    "sin": lambda y, x: (apply("cos", x),),
    "cos": lambda y, x: (_product(-1, apply("sin", x)),),
    "floor": lambda y, x: (0,),
    "fma": lambda y, a, b, c: (b, a, 1),
    "ndtr": lambda y, x: (_normal_density(x),),
    "sqrt": lambda y, x: (apply("/", 0.5, y),),
    "rsqrt": lambda y, x: (_product(-0.5, y, y, y),),
    "tanh": lambda y, x: (_complement(_product(y, y)),),
    "erf": lambda y, x: (_bell(x, 1, 2 / math.sqrt(math.pi)),),
    "sigmoid": lambda y, x: (_product(y, _complement(y)),),
    "silu": lambda y, x: (_gated(x, x, 1),),
    "gelu": lambda y, x: (_of_gelu(x),),
    "gelu_tanh": lambda y, x: (_of_gelu_tanh(x),),
}
# From the operands and then their derivatives. These select and do not multiply, so a branch that
# is not taken may be NaN.
_CHOICES: dict[str, Callable[..., Expression]] = {
    "where": lambda condition, x, y, _, of_x, of_y: apply("where", condition, of_x, of_y),
    "relu": lambda x, of_x: _where(">", x, 0.0, of_x, 0.0),
    "min": _of_extreme("<"),
    "max": _of_extreme(">"),
    "clip": _of_clip,
}
