"""Translates a tensor in a graph into an expression for one of its elements.

Views become arithmetic on the indices. What cannot be followed further becomes an input.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from nvrtc_kernels.core.dtypes import FP64
from nvrtc_kernels.core.expressions.tree import (
    DTYPE_KINDS,
    Element,
    Expression,
    Kind,
    Variable,
    apply,
    bounds_of,
    constant,
    count_uses,
)
from nvrtc_kernels.interop.torch.backend import pointwise
from nvrtc_kernels.interop.torch.backend.nodes import (
    Left,
    dtype_of,
    is_one,
    name_of,
    same,
    tensor_of,
)
from nvrtc_kernels.interop.torch.backend.traffic import RESHAPES
from nvrtc_kernels.ops.attention.expressions import NAMES

Index = tuple[Expression, ...]

# Under the names that users write.
COORDINATES = {name: Variable(name, Kind.INT, NAMES[name].interval) for name in "bhij"}

_ZERO = constant(0)
_MOST_DEPTH = 48


class Elements:
    """`known` are nodes with no axes whose values are given. `may_read` says whether a node may be
    an input, at these indices."""

    def __init__(
        self,
        known: Mapping[Node, Expression],
        may_read: Callable[[Node, Index], bool],
        prefix: str,
    ) -> None:
        self._found: dict[Any, Expression] = {(node, ()): tree for node, tree in known.items()}
        self._may_read, self._prefix, self._depth = may_read, prefix, 0
        self._names: dict[Node, str] = {}

    def inputs_of(self, tree: Expression) -> dict[str, Node]:
        used = {getattr(x, "param", None) or getattr(x, "cpp", None) for x in count_uses([tree])}
        return {name: node for node, name in self._names.items() if name in used}

    def at(self, node: Node, index: Index) -> Expression:
        """The index is for a shape that the node broadcasts to."""
        if isinstance(node.meta.get("val"), torch.SymInt):
            return self._input(node, ())
        shape = tensor_of(node).shape
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        index = tuple(_ZERO if is_one(size) else each for each, size in own)
        if (node, index) not in self._found:
            self._depth += 1
            try:
                self._found[node, index] = self._followed(node, index)
            except Left:
                if not self._may_read(node, index):
                    raise
                self._found[node, index] = self._input(node, index)
            finally:
                self._depth -= 1
        return self._found[node, index]

    def _input(self, node: Node, index: Index) -> Expression:
        if isinstance(node.meta["val"], torch.SymInt):
            kind = Kind.LONG
        elif (dtype := dtype_of(tensor_of(node))) is FP64:
            raise Left("it reads fp64")
        else:
            kind = DTYPE_KINDS[dtype]
        if not self._may_read(node, index):
            raise Left("it reads a number that is computed from sizes")
        name = self._names.setdefault(node, f"{self._prefix}{len(self._names)}")
        return Element(name, dtype, index) if index else Variable(name, kind)

    def _followed(self, node: Node, index: Index) -> Expression:
        name = name_of(node)
        if self._depth > _MOST_DEPTH:
            raise Left("it is too long")
        if name == "iota":
            return self._affine(index[0], node.kwargs["start"], node.kwargs["step"])
        if name == "index":
            return self._indexed(node, index)
        if name in (*RESHAPES, "unsqueeze", "squeeze", "permute", "slice", "select"):
            return self.at(node.args[0], self._through_view(node, index))
        return pointwise.translate(node, lambda operand: self.at(operand, index))

    def _through_view(self, node: Node, index: Index) -> Index:
        name, (source, *arguments) = name_of(node), node.args
        shape = tuple(tensor_of(source).shape)
        if name == "permute":
            order = [axis % len(shape) for axis in arguments[0]]
            return tuple(index[order.index(axis)] for axis in range(len(shape)))
        if name in ("slice", "select"):
            given = (
                dict(zip(("dim", "start", "end", "step"), arguments, strict=False)) | node.kwargs
            )
            axis, start, step = (
                given.get("dim", 0) % len(shape),
                given.get("start") or 0,
                given.get("step", 1),
            )
            if not isinstance(start, int) or (start < 0 and not isinstance(shape[axis], int)):
                raise Left("a slice starts at a symbolic place")
            start = max(start + shape[axis], 0) if start < 0 else start
            if name == "select":
                return *index[:axis], constant(start), *index[axis:]
            return *index[:axis], self._affine(index[axis], start, step), *index[axis + 1 :]
        kept = [
            (at, n) for at, n in zip(index, tensor_of(node).shape, strict=True) if not is_one(n)
        ]
        if not same([n for _, n in kept], [n for n in shape if not is_one(n)]):
            raise Left("a reshape joins or cuts axes")
        rest = (at for at, _ in kept)
        return tuple(_ZERO if is_one(size) else next(rest) for size in shape)

    def _affine(self, index: Expression, start: Any, step: Any) -> Expression:
        start, step = (
            self.at(x, ()) if isinstance(x, Node) else constant(x) for x in (start, step)
        )
        index = index if step == constant(1) else apply("*", index, step)
        return index if start == _ZERO else apply("+", index, start)

    def _indexed(self, node: Node, index: Index) -> Expression:
        source, given = node.args
        shape = tensor_of(source).shape
        if any(x is None or tensor_of(x).dtype in (torch.bool, torch.uint8) for x in given):
            raise Left("it is indexed by a mask or a slice")
        count = len(index) - (len(shape) - len(given))
        places = [self.at(each, index[:count]) for each in given]
        return self.at(source, (*_from_the_end(places, shape), *index[count:]))


def _from_the_end(places: Sequence[Expression], shape: Sequence[Any]) -> list[Expression]:
    """PyTorch counts a negative index so."""
    found = []
    for place, size in zip(places, shape, strict=False):
        if bounds_of(place)[0] < 0:
            if not isinstance(size, int):
                raise Left("an index may be negative, in an axis of symbolic size")
            place = apply("where", apply("<", place, 0), apply("+", place, size), place)
        found.append(place)
    return found
