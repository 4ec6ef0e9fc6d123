"""Prints a tree as C++. The functions that it calls are in nk/primitives/functions.cuh."""

import numpy as np

from nvrtc_kernels.core.expressions.tree import (
    Applied,
    Constant,
    Conversion,
    Element,
    Expression,
    Kind,
    Variable,
)

TYPES = {Kind.BOOL: "bool", Kind.INT: "int", Kind.LONG: "nk::int64_t", Kind.FLOAT: "float"}

_CALLS = {
    **{name: f"{name}f" for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf")},
    **{name: f"nk::{name}" for name in ("relu", "sigmoid", "silu", "gelu", "gelu_tanh")},
    "abs": "abs",
    "min": "nk::minimum",
    "max": "nk::maximum",
    "//": "nk::floor_divide",
    "%": "nk::modulo",
    "**": "nk::power",
}
_FORMS = {"negate": "-{}", "~": "~{}", "where": "{} ? {} : {}"}
# No operation can trap, and && would put a branch on every element of a tile.
_BOOL_FORMS = {"~": "!{}", "&": "bool({} & {})", "|": "bool({} | {})"}


def to_cpp(node: Expression) -> str:
    match node:
        case Variable():
            return node.cpp
        case Constant() | Conversion(operand=Constant()):
            return _literal(node)
        case Conversion():
            return f"{TYPES[node.kind]}({to_cpp(node.operand)})"
        case Element():
            tensor = (f"p.{node.param}{part}" for part in ("", "_shape", "_strides"))
            read = f"nk::element({', '.join((*tensor, *map(to_cpp, node.indices)))})"
            return f"{'nk::to_float' if node.kind is Kind.FLOAT else TYPES[node.kind]}({read})"
        case Applied(operation="clip"):
            return "nk::minimum(nk::maximum({}, {}), {})".format(*map(to_cpp, node.operands))
        case Applied(operation=operation) if operation in _CALLS:
            return f"{_CALLS[operation]}({', '.join(map(to_cpp, node.operands))})"
    forms = _FORMS | _BOOL_FORMS if node.kind is Kind.BOOL else _FORMS
    form = forms.get(node.operation, f"{{}} {node.operation} {{}}")
    return form.format(*map(_enclosed, node.operands))


def _enclosed(node: Expression) -> str:
    text = to_cpp(node)
    is_operator = isinstance(node, Applied) and node.operation not in (*_CALLS, "clip")
    return f"({text})" if is_operator or text.startswith("-") else text


def _literal(node: Constant | Conversion) -> str:
    source = node.operand if isinstance(node, Conversion) else node
    assert isinstance(source, Constant)
    if node.kind is Kind.BOOL:
        return "true" if source.value else "false"
    if node.kind is not Kind.FLOAT:
        return f"{int(source.value)}{'LL' if node.kind is Kind.LONG else ''}"
    with np.errstate(over="ignore"):
        value = np.float32(source.value)
    named = {"inf": "nk::kInfinity", "-inf": "-nk::kInfinity", "nan": "__int_as_float(0x7fffffff)"}
    return named.get(str(value), f"{value!s}f")
