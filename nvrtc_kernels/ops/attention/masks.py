"""Takes a mask apart, so that what depends on only the query or only the key is computed once."""

from dataclasses import replace
from typing import NamedTuple

from nvrtc_kernels.core.expressions.cpp import to_cpp
from nvrtc_kernels.core.expressions.tree import (
    Applied,
    Constant,
    Conversion,
    Element,
    Expression,
    Kind,
    Variable,
    bounds_of,
    children,
    walk,
    with_children,
)
from nvrtc_kernels.ops.attention.expressions import NAMES

_MOST_TERMS = 2  # on each side, since they stay in registers
_TILE_BITS = 7  # the usual tile of keys is 128 long, and starts at a multiple of that
_COSTLY = ("//", "%", "**")

# How each operation's bounds follow from its operands'.
_ANY_KIND = {
    "min": "Range::least({0}, {1})",
    "max": "Range::most({0}, {1})",
    "<": "Range::less({0}, {1})",
    ">": "Range::less({1}, {0})",
    "<=": "Range::opposite(Range::less({1}, {0}))",
    ">=": "Range::opposite(Range::less({0}, {1}))",
    "==": "Range::equal({0}, {1})",
    "!=": "Range::opposite(Range::equal({0}, {1}))",
}
_OF_INTEGERS = {
    "+": "Range::add({0}, {1})",
    "-": "Range::subtract({0}, {1})",
    "abs": "Range::magnitude({0})",
}
_OF_BOOLS = {"&": _ANY_KIND["min"], "|": _ANY_KIND["max"], "~": "Range::opposite({0})"}


class HoistedMask(NamedTuple):
    """`rest` names the terms as `query.term0`, `key.term0` and so on."""

    rest: Expression
    terms: dict[str, list[Expression]]


def hoist_terms(mask: Expression) -> HoistedMask:
    terms: dict[str, list[Expression]] = {"query": [], "key": []}

    def rest_of(node: Expression) -> Expression:
        # The heads of a tile share its keys' terms.
        side = {"i": "query", "hi": "query", "j": "key"}.get(_varies_with(node, "hij"))
        if side and any(map(_is_costly, walk(node))):
            if node not in terms[side] and len(terms[side]) < _MOST_TERMS:
                terms[side].append(node)
            if node in terms[side]:
                return Variable(f"{side}.term{terms[side].index(node)}", node.kind)
        return with_children(node, rest_of)

    return HoistedMask(rest_of(mask), terms)


def reads_by_key(tree: Expression) -> bool:
    """Then a thread reads a value for many of its scores, and loads them all at once."""
    return any(_varies_within_a_tile(node) for node in walk(tree) if isinstance(node, Element))


def _varies_within_a_tile(node: Expression) -> bool:
    match node:
        case Variable(name):
            return name == "j" or name.startswith("key.")
        case Applied(">>", (Variable("j"), Constant(shift))) if shift >= _TILE_BITS:
            return False
    return any(map(_varies_within_a_tile, children(node)))


def range_cpp(node: Expression) -> str:
    """Bounds an integer or a bool over the queries `i0` to `i1` and the keys `j0` to `j1`."""
    varies = _varies_with(node, "ij")
    if not varies:
        return f"Range::only({to_cpp(node)})"
    if varies != "ij":
        return f"Range::over({varies}0, {varies}1, [&](int {varies}) {{ return {to_cpp(node)}; }})"
    low, high = bounds_of(node)
    anything = f"Range{{~{~low}LL, {high}LL}}"  # the least int64 has no literal
    match node:
        case Element(indices=indices) if not {NAMES["i"], NAMES["j"]} & set(indices):
            element = to_cpp(replace(node, indices=(Variable("place...", Kind.LONG),)))
            read = f"[&](auto... place) {{ return {element}; }}"
            return f"Range::of_table({', '.join([anything, read, *map(range_cpp, indices)])})"
        case Conversion(operand=operand) if operand.kind < node.kind:
            return range_cpp(operand)
        case Applied(operands=operands) if not node.saturates:
            forms = _ANY_KIND | (_OF_BOOLS if node.kind is Kind.BOOL else _OF_INTEGERS)
            if node.operation in forms and all(each.kind is not Kind.FLOAT for each in operands):
                return forms[node.operation].format(*map(range_cpp, operands))
    return anything


def _varies_with(node: Expression, names: str) -> str:
    variables = {each for each in walk(node) if isinstance(each, Variable)}
    return "".join(name for name in names if NAMES[name] in variables)


def _is_costly(node: Expression) -> bool:
    return isinstance(node, Element) or (isinstance(node, Applied) and node.operation in _COSTLY)
