"""Turns an expression's syntax into a typed tree. Inputs become numbered parameters."""

import ast
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from nvrtc_kernels.core.errors import SpecError, suggest
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType, argument_name, identifier
from nvrtc_kernels.core.expressions.text import Text
from nvrtc_kernels.core.expressions.tree import (
    DTYPE_KINDS,
    OPERATIONS,
    Element,
    Expression,
    Kind,
    Variable,
    apply,
    as_number,
    children,
    constant,
    convert,
    walk,
)
from nvrtc_kernels.core.tensor import Shape

BROADCASTING = ("b", "h", "g")  # an axis of size 1 that one of these indexes serves all its values
MOST_DEPTH = 64
_MOST_NODES = 8192  # once names, chained comparisons, `and` and `or` have repeated their operands

FUNCTIONS = [name for name in OPERATIONS if name.isidentifier() and name != "negate"]

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.Invert: "~",
    ast.USub: "negate",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_ALLOWED = (
    "Use numbers, names, indexed tensors, + - * / // % **, comparisons, & | ^ ~ << >>, and, or, "
    "not, x if c else y, (name := x), and calls."
)


class Use(NamedTuple):
    """An input, as one of a kernel's parameters."""

    param: str
    name: str
    type: InputType  # with a colon for each index, if it is indexed here
    place: ast.expr
    broadcasts: tuple[tuple[int, str], ...] = ()  # each axis under one of BROADCASTING, and which

    def broadcast_shape(self, shape: Shape, extents: Mapping[str, int]) -> Shape:
        wide = {axis: extents[name] for axis, name in self.broadcasts if shape[axis] == 1}
        return tuple(wide.get(axis, size) for axis, size in enumerate(shape))


class PlainIndex(NamedTuple):
    """An index that is just a name of the operator's, as both are in `doc[b, i]`."""

    input: str
    axis: int
    place: ast.Name


@dataclass(frozen=True)
class Formula:
    text: Text
    trees: tuple[Expression, ...]
    uses: tuple[Use, ...]
    plain_indices: tuple[PlainIndex, ...]

    @property
    def tree(self) -> Expression:
        (only,) = self.trees
        return only


def parse(
    text: Text,
    names: Mapping[str, Expression],
    inputs: Mapping[str, InputType],
    strided: bool = False,
    parts: Sequence[ast.expr] = (),
) -> Formula:
    """`names` are the operator's own, among them the coordinates. Unless `strided`, the operator
    gives each bare tensor dense rows. A text that holds several expressions has them as `parts`."""
    parser = _Parser(text, names, inputs, strided)
    trees = tuple(parser.read(each, depth=1) for each in parts or [text.syntax])
    return Formula(text, trees, tuple(parser.uses.values()), tuple(parser.plain_indices))


def _height(tree: Expression) -> int:
    return max((1 + _height(child) for child in children(tree)), default=0)


class _Parser:
    def __init__(
        self,
        text: Text,
        names: Mapping[str, Expression],
        inputs: Mapping[str, InputType],
        strided: bool,
    ) -> None:
        self._text, self._names, self._strided = text, names, strided
        self._inputs: dict[str, tuple[str, InputType]] = {}
        for name, declared in inputs.items():
            if identifier(name) in names.keys() | self._inputs:
                raise SpecError(
                    f"inputs has the key {name!r}, which already means something in the "
                    f"{text.field}. Rename it."
                )
            self._inputs[identifier(name)] = name, declared
        self._assigned: dict[str, Expression] = {}
        self._repeated = 0  # nodes that uses of those names stand for
        self.uses: dict[Hashable, Use] = {}
        self.plain_indices: list[PlainIndex] = []

    def read(self, node: ast.expr, depth: int) -> Expression:
        if depth > MOST_DEPTH:
            raise self._text.error(node, f"It is over {MOST_DEPTH} deep here. Group its terms.")
        match node:
            case ast.Constant(value=int() | float() as value):
                too_wide = isinstance(value, int) and value.bit_length() > 1023
                return constant(float("inf") if too_wide else value)
            case ast.NamedExpr():
                return self._assign(node.target, self.read(node.value, depth))
            case ast.Name() if node.id in self._assigned:
                return self._recall(node, depth)
            case ast.Name():
                return self._name(node)
            case ast.Subscript(value=ast.Name() as tensor, slice=index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return self._element(node, tensor, indices, depth)
            case ast.BinOp(left, op, right):
                return self._apply(node, self._operator(node, op), [left, right], depth)
            case ast.UnaryOp(ast.UAdd(), operand):
                return as_number(self.read(operand, depth + 1))
            case ast.UnaryOp(ast.Not(), operand):
                return apply("~", convert(self.read(operand, depth + 1), Kind.BOOL))
            case ast.UnaryOp(op, operand):
                return self._apply(node, self._operator(node, op), [operand], depth)
            case ast.IfExp(test, body, orelse):
                return self._apply(node, "where", [test, body, orelse], depth)
            case ast.Compare():
                return self._limited(node, self._comparison(node, depth))
            case ast.BoolOp():
                return self._limited(node, self._logic(node, depth))
            case ast.Call():
                return self._call(node, depth)
            case ast.Attribute():
                raise self._text.error(node, f"An attribute is not allowed. {_ALLOWED}")
        raise self._text.error(node, f"This is not allowed. {_ALLOWED}")

    def _operator(self, node: ast.expr, operator: ast.AST) -> str:
        if type(operator) not in _OPERATORS:
            raise self._text.error(node, f"This operator is not allowed. {_ALLOWED}")
        return _OPERATORS[type(operator)]

    def _apply(self, node: ast.expr, name: str, given: list[ast.expr], depth: int) -> Expression:
        operands = [self.read(each, depth + 1) for each in given]
        try:
            return apply(name, *operands)
        except SpecError as error:
            raise self._text.error(node, str(error)) from None

    def _chain(self, nodes: list[ast.expr], depth: int) -> list[Expression]:
        """Operands that will be joined two at a time."""
        return [self.read(each, depth + len(nodes) - 1) for each in nodes]

    def _comparison(self, node: ast.Compare, depth: int) -> Expression:
        pairs = pairwise(self._chain([node.left, *node.comparators], depth))
        links: list[Expression] = [
            apply(self._operator(node, op), *pair) for op, pair in zip(node.ops, pairs, strict=True)
        ]
        return reduce(lambda first, second: apply("&", first, second), links)

    def _logic(self, node: ast.BoolOp, depth: int) -> Expression:
        is_and = isinstance(node.op, ast.And)
        *firsts, rest = self._chain(node.values, depth)
        for first in reversed(firsts):
            if first.kind is rest.kind is Kind.BOOL:
                rest = apply("&" if is_and else "|", first, rest)
            else:
                rest = apply("where", first, *((rest, first) if is_and else (first, rest)))
        return rest

    def _limited(self, node: ast.expr, tree: Expression) -> Expression:
        if sum(1 for _ in walk(tree)) > _MOST_NODES:
            raise self._text.error(node, f"It grows to over {_MOST_NODES:,} terms. Simplify it.")
        return tree

    def _call(self, node: ast.Call, depth: int) -> Expression:
        if isinstance(node.func, ast.Attribute):
            raise self._text.error(
                node.func, f"An attribute is not allowed. {suggest(node.func.attr, FUNCTIONS)}"
            )
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        if name not in FUNCTIONS:
            raise self._text.error(node.func, f"This cannot be called. {suggest(name, FUNCTIONS)}")
        if node.keywords:
            raise self._text.error(node.keywords[0].value, "Give arguments by position.")
        if name in ("min", "max") and len(node.args) > 2:
            return reduce(lambda x, y: apply(name, x, y), self._chain(node.args, depth))
        return self._apply(node, name, node.args, depth)

    def _assign(self, name: ast.Name, tree: Expression) -> Expression:
        if name.id in {*self._names, *self._inputs, *self._assigned}:
            raise self._text.error(name, f"{name.id} already means something. Use a new name.")
        self._assigned[name.id] = tree
        return tree

    def _recall(self, name: ast.Name, depth: int) -> Expression:
        tree = self._assigned[name.id]
        self._repeated += sum(1 for _ in walk(tree))
        if self._repeated > _MOST_NODES:
            raise self._text.error(name, f"It grows to over {_MOST_NODES:,} terms. Simplify it.")
        if depth + _height(tree) > MOST_DEPTH:
            raise self._text.error(name, f"It is over {MOST_DEPTH} deep here. Group its terms.")
        return tree

    def _name(self, node: ast.Name) -> Expression:
        if node.id in self._names:
            return self._names[node.id]
        name, declared = self._input(node)
        if declared.axes is None:
            return Variable(f"p.{self._param(name, declared, node)}", DTYPE_KINDS[declared.dtype])
        if INDEXED in declared.axes:
            raise self._text.error(node, f"{name} is declared as {declared}. Index it.")
        indices = tuple(self._names[axis] for axis in declared.axes) or (constant(0),)
        param = self._param(name, declared, node)
        return Element(param, declared.dtype, indices, is_bare=not self._strided)

    def _element(
        self, node: ast.expr, tensor: ast.Name, given: list[ast.expr], depth: int
    ) -> Element:
        indices = [self._index(each, depth + 1) for each in given]
        if tensor.id in self._names.keys() | self._assigned or self._input(tensor)[1].axes is None:
            raise self._text.error(node, f"{tensor.id} is a number. Remove the index.")
        name, declared = self._input(tensor)
        used = InputType(declared.dtype, (INDEXED,) * len(indices))
        if not indices or (INDEXED in (declared.axes or ()) and used != declared):
            raise self._text.error(node, f"{name} is {declared}. Give one index for each axis.")
        plain = [
            PlainIndex(name, axis, each)
            for axis, each in enumerate(given)
            if isinstance(each, ast.Name) and each.id in self._names
        ]
        self.plain_indices += plain
        broadcasts = [(x.axis, x.place.id) for x in plain if x.place.id in BROADCASTING]
        return Element(self._param(name, used, node, *broadcasts), declared.dtype, tuple(indices))

    def _index(self, node: ast.expr, depth: int) -> Expression:
        index = self.read(node, depth)
        if index.kind is Kind.FLOAT:
            raise self._text.error(node, "This index is a float. Give an integer.")
        return as_number(index)

    def _input(self, node: ast.Name) -> tuple[str, InputType]:
        if node.id not in self._inputs:
            remedy = suggest(node.id, [*self._names, *self._inputs, *self._assigned])
            raise self._text.error(
                node, f"{node.id!r} is not known. {remedy} Or give {argument_name(node.id)}."
            )
        return self._inputs[node.id]

    def _param(
        self, name: str, used: InputType, place: ast.expr, *broadcasts: tuple[int, str]
    ) -> str:
        use = Use(f"{self._text.field}_input{len(self.uses)}", name, used, place, broadcasts)
        return self.uses.setdefault((name, used, broadcasts), use).param
