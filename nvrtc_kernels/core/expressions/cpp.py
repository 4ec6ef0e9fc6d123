"""Prints a tree as C++. The functions that it calls are in nk/primitives/functions.cuh."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nvrtc_kernels.core.dtypes import FP32, DType
from nvrtc_kernels.core.expressions.tree import (
    MOST_INLINED,
    Applied,
    Constant,
    Conversion,
    Element,
    Expression,
    Kind,
    Variable,
    common_subexpressions,
    count_instructions,
    substitute,
    walk,
    with_children,
)

_WHOLE_TYPES = {Kind.BOOL: "bool", Kind.INT: "int", Kind.LONG: "nk::int64_t"}

_CALLS = {
    **{name: name for name in ("abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf")},
    **{name: f"nk::{name}" for name in ("relu", "sigmoid", "silu", "gelu", "gelu_tanh", "clip")},
    **{name: name for name in ("sin", "cos", "floor", "log1p", "fma")},
    "ndtr": "nk::ndtr",
    "exp2": "nk::fast_exp2",
    "<<": "nk::shift_left",
    ">>": "nk::shift_right",
    "min": "nk::minimum",
    "max": "nk::maximum",
    "//": "nk::floor_divide",
    "%": "nk::modulo",
    "**": "nk::power",
}
# In int64, `power`, `floor_divide` and `shift_left` always saturate.
_SATURATING = {"+": "add", "-": "subtract", "*": "multiply", "negate": "negate", "abs": "abs"}
_FORMS = {"negate": "-{}", "~": "~{}", "where": "{} ? {} : {}"}
# No operation can trap, and && would put a branch on every element of a tile.
_BOOL_FORMS = {"~": "!{}", "&": "bool({} & {})", "|": "bool({} | {})", "^": "{} != {}"}


class Body(NamedTuple):
    """Of a function that gives several values, and names what they have in common."""

    definitions: list[tuple[str, Expression]]
    values: list[Expression]

    @property
    def inlining(self) -> str:
        trees = [*(tree for _, tree in self.definitions), *self.values]
        return _specifier(count_instructions(node for tree in trees for node in walk(tree)))


def body_of(trees: Sequence[Expression]) -> Body:
    common = common_subexpressions(trees)
    names = {node: Variable(f"t{i}", node.kind) for i, node in enumerate(common)}
    definitions = [
        (name.cpp, with_children(node, lambda child: substitute(child, names)))
        for node, name in names.items()
    ]
    return Body(definitions, [substitute(tree, names) for tree in trees])


def cpp_type(node: Expression, real: DType = FP32) -> str:
    return _WHOLE_TYPES.get(node.kind, real.cpp)


def inlining(trees: Iterable[Expression]) -> str:
    """The specifier of a function that evaluates these."""
    return _specifier(max((count_instructions(walk(tree)) for tree in trees), default=0))


def _specifier(instructions: int) -> str:
    return "__noinline__" if instructions > MOST_INLINED else "NK_DEVICE"


def to_cpp(node: Expression, real: DType = FP32) -> str:
    """`real` is the type of every float."""
    type_name = cpp_type(node, real)
    match node:
        case Variable():
            return node.cpp
        case Constant() | Conversion(operand=Constant()):
            return _literal(node, real)
        case Conversion():
            return f"{type_name}({to_cpp(node.operand, real)})"
        case Element():
            tensor = (f"p.{node.param}{part}" for part in ("", "_shape", "_strides"))
            arguments = ", ".join((*tensor, *(to_cpp(each, real) for each in node.indices)))
            return f"nk::{'bare_' * node.is_bare}element<{type_name}>({arguments})"
        case Applied() if function := _function(node):
            return f"{function}({', '.join(to_cpp(x, real) for x in node.operands)})"
    forms = _FORMS | _BOOL_FORMS if node.kind is Kind.BOOL else _FORMS
    form = forms.get(node.operation, f"{{}} {node.operation} {{}}")
    return form.format(*(_enclosed(each, real) for each in node.operands))


def _function(node: Applied) -> str | None:
    if node.saturates and node.operation in _SATURATING:
        return f"nk::saturating::{_SATURATING[node.operation]}"
    return _CALLS.get(node.operation)


def _enclosed(node: Expression, real: DType) -> str:
    text = to_cpp(node, real)
    is_operator = isinstance(node, Applied) and not _function(node)
    return f"({text})" if is_operator or text.startswith("-") else text


def _literal(node: Constant | Conversion, real: DType) -> str:
    source = node.operand if isinstance(node, Conversion) else node
    assert isinstance(source, Constant)
    if node.kind is Kind.BOOL:
        return "true" if source.value else "false"
    if node.kind is not Kind.FLOAT:
        return f"{int(source.value)}{'LL' if node.kind is Kind.LONG else ''}"
    with np.errstate(over="ignore"):
        text = str(real.numpy.type(source.value))
    named = {"inf": "nk::kInfinity", "-inf": "-nk::kInfinity", "nan": "__int_as_float(0x7fffffff)"}
    return f"{real.cpp}({named[text]})" if text in named else text + "f" * (real is FP32)
