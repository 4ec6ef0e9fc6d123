"""Prints trees in the language itself, for expressions that this package writes."""

import math
from collections.abc import Sequence

from nvrtc_kernels.core.expressions.tree import (
    Applied,
    Constant,
    Conversion,
    Element,
    Expression,
    Kind,
    Variable,
    common_subexpressions,
)

# How tightly each operator binds, as in Python.
_PRECEDENCE = {
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), 1),
    "|": 2,
    "^": 3,
    "&": 4,
    "<<": 5,
    ">>": 5,
    "+": 6,
    "-": 6,
    **dict.fromkeys(("*", "/", "//", "%"), 7),
    "negate": 8,
    "~": 8,
    "**": 9,
}
_ATOM = 10
_NOT_FINITE = {"inf": "1e999", "-inf": "-1e999", "nan": "(0 * 1e999)"}


def unparse(trees: Sequence[Expression]) -> list[str]:
    """A text for each, to be joined in order. Variables and tensors appear under their C++ names.

    What they have in common is named where it first appears, as t0, t1 and so on.
    """
    printer = _Printer(set(common_subexpressions(trees)))
    return [printer.operand(tree, 0) for tree in trees]


class _Printer:
    def __init__(self, common: set[Expression]) -> None:
        self._common = common
        self._names: dict[Expression, str] = {}

    def operand(self, node: Expression, least_precedence: int) -> str:
        if node in self._names:
            return self._names[node]
        text, precedence = self._print(node)
        if node in self._common:
            self._names[node] = name = f"t{len(self._names)}"
            return f"({name} := {text})"
        return text if precedence >= least_precedence else f"({text})"

    def _print(self, node: Expression) -> tuple[str, int]:
        match node:
            case Variable():
                return node.cpp, _ATOM
            case Constant() | Conversion(operand=Constant()):
                text = _literal(node)
                return text, _PRECEDENCE["negate"] if text.startswith("-") else _ATOM
            case Element():
                return f"{node.param}[{self._listed(node.indices)}]", _ATOM
            case Conversion(kind=Kind.BOOL):
                return f"{self.operand(node.operand, 2)} != 0", 1
            case Conversion():
                zero = 0.0 if node.kind is Kind.FLOAT else 0
                return f"{self.operand(node.operand, 6)} + {zero}", 6
        if node.operation not in _PRECEDENCE:
            return f"{node.operation}({self._listed(_unconverted(node))})", _ATOM
        precedence, (*left, right) = _PRECEDENCE[node.operation], _unconverted(node)
        if not left:
            return (
                f"{'~' if node.operation == '~' else '-'}{self.operand(right, _ATOM)}",
                precedence,
            )
        # Comparisons would chain, and a power groups from the right.
        first = self.operand(left[0], precedence + (precedence in (1, 9)))
        return f"{first} {node.operation} {self.operand(right, precedence + 1)}", precedence

    def _listed(self, nodes: Sequence[Expression]) -> str:
        return ", ".join([self.operand(node, 0) for node in nodes])


def _unconverted(node: Applied) -> list[Expression]:
    """Its operands, without the conversions that parsing would add again."""
    values = node.operands[node.operation == "where" :]
    found = max(_widened(each).kind for each in values)
    is_implied = found is values[0].kind or (found, values[0].kind) == (Kind.INT, Kind.LONG)
    return list(map(_widened, node.operands) if is_implied else node.operands)


def _widened(node: Expression) -> Expression:
    """The node that this one widens, or else itself. A constant is printed in its new kind."""
    match node:
        case Conversion(operand, kind) if operand.kind < kind and not isinstance(operand, Constant):
            return operand
    return node


def _literal(node: Constant | Conversion) -> str:
    source = node.operand if isinstance(node, Conversion) else node
    assert isinstance(source, Constant)
    if node.kind is not Kind.FLOAT:
        return str(bool(source.value) if node.kind is Kind.BOOL else int(source.value))
    value = float(source.value)
    return repr(value) if math.isfinite(value) else _NOT_FINITE[repr(value)]
