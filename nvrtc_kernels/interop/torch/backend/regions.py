"""Follows a product through a graph, and translates all that could be part of its epilogue."""

import heapq
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

from torch.fx import Node

from nvrtc_kernels.core.expressions.tree import (
    DTYPE_KINDS,
    Expression,
    Kind,
    Variable,
    apply,
    count_uses,
)
from nvrtc_kernels.interop.torch.backend import pointwise
from nvrtc_kernels.interop.torch.backend.nodes import (
    Left,
    dtype_of,
    is_dense,
    is_one,
    name_of,
    same,
    tensor_of,
)
from nvrtc_kernels.interop.torch.backend.traffic import RESHAPES, is_stored
from nvrtc_kernels.ops.gemm.epilogue import PAIR
from nvrtc_kernels.ops.gemm.results import Reduction

_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max"}
_MOST_NODES, _MOST_DEPTH = 96, 24
# A product that was not rounded could fall on the other side of a step from the one that was.
_STEPS = ("floor", "remainder", "floor_divide", *pointwise.COMPARISONS)


class Product(NamedTuple):
    """alpha * a @ b + beta * bias."""

    node: Node
    a: Node
    b: Node
    bias: Node | None
    alpha: Any
    beta: Any


class Varies(Enum):
    """Along which of the result's axes a tensor does. Its elements lie in the result's order."""

    NOT = auto()
    BY_ROW = auto()  # through the whole batch
    BY_COLUMN = auto()
    WHOLLY = auto()


class Input(NamedTuple):
    node: Node
    varies: Varies


class Member(NamedTuple):
    """A node that an epilogue can give."""

    tree: Expression
    sizes: Sequence[Any] | None  # that reshape a result to it, if its shape is not the product's
    operands: tuple[Node, ...] = ()  # that are members too
    inputs: frozenset[Variable] = frozenset()  # that it reads itself
    reduction: Reduction | None = None


class Region:
    """The epilogue runs where the last product does, so its inputs must be ready by then.

    `order` numbers the graph's nodes. Between those in `span`, nothing is changed in place.
    """

    def __init__(self, products: Sequence[Product], order: Mapping[Node, int], span: range) -> None:
        self.products, self.order, self._span = products, order, span
        self.place = order[products[-1].node]
        self.members: dict[Node, Member] = {}
        self.inputs: dict[Variable, Input] = {}
        self.absorbed: dict[Input, Expression] = {}  # every operand, as the epilogue has it
        self._shape = tuple(tensor_of(products[0].node).shape)
        self._device = tensor_of(products[0].node).device
        for product, name in zip(products, PAIR if products[1:] else ["acc"], strict=True):
            self.members[product.node] = self._root(product, Variable(name, Kind.FLOAT))
        self._grow()

    def inputs_of(self, trees: Sequence[Expression]) -> list[Variable]:
        return [x for x in count_uses(trees) if isinstance(x, Variable) and x in self.inputs]

    def _root(self, product: Product, acc: Expression) -> Member:
        if isinstance(product.alpha, Node) or isinstance(product.beta, Node) or not product.alpha:
            raise Left("alpha or beta is symbolic, or alpha is 0")
        tree = acc if product.alpha == 1 else apply("*", acc, product.alpha)
        if product.bias is not None and product.beta != 0:
            bias = self._broadcast(product.bias, self._shape, Varies.WHOLLY, 0)
            tree = apply("+", tree, bias if product.beta == 1 else apply("*", bias, product.beta))
        return Member(tree, None, inputs=frozenset(self.inputs_of([tree])))

    def _grow(self) -> None:
        queue = sorted({(self.order[x], x) for node in self.members for x in node.users})
        seen = {node for _, node in queue}
        while queue and len(self.members) < _MOST_NODES:
            place, node = heapq.heappop(queue)
            if place not in self._span or node in self.members:
                continue
            try:
                self.members[node] = member = self._member(node)
            except Left:
                continue
            for user in () if member.reduction else node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(queue, (self.order[user], user))

    def _member(self, node: Node) -> Member:
        name, value = name_of(node), tensor_of(node)
        operands = tuple(each for each in node.all_input_nodes if each in self.members)
        first = self.members[operands[0]]
        if not is_dense(value) or any(self.members[each].reduction for each in operands):
            raise Left("it is laid out otherwise, or follows a reduction")
        if name in RESHAPES:
            return Member(first.tree, node.args[1], operands)
        if dtype_of(value).bits > 32 or DTYPE_KINDS[dtype_of(value)] in (Kind.INT, Kind.LONG):
            raise Left("it is an integer, or fp64")
        if name in _REDUCTIONS:
            return self._reduction(node, operands[0])
        if name == "clone" or not all(same(tensor_of(x).shape, value.shape) for x in operands):
            raise Left("it copies the product")
        is_against_number = name in pointwise.COMPARISONS and not isinstance(node.args[1], Node)
        if (name in _STEPS or node.kwargs.get("rounding_mode")) and not is_against_number:
            raise Left("it steps")
        own: list[Expression] = []

        def operand(each: Node) -> Expression:
            if each in self.members:
                return self.members[each].tree
            own.append(self._broadcast(each, value.shape, Varies.WHOLLY, 0))
            return own[-1]

        tree = pointwise.translate(node, operand)
        return Member(tree, first.sizes, operands, frozenset(self.inputs_of(own)))

    def _reduction(self, node: Node, operand: Node) -> Member:
        shape, of_operand = tuple(tensor_of(operand).shape), self.members[operand]
        given = dict(zip(("self", "dim", "keepdim"), node.args, strict=False)) | node.kwargs
        axes = {axis % len(shape) for axis in given.get("dim") or ()}
        split = self._first_column_axis(shape)
        reduced = {i for i, size in enumerate(shape) if i in axes and not is_one(size)}
        rows, columns = (
            {i for i in span if not is_one(shape[i])}
            for span in (range(split), range(split, len(shape)))
        )
        is_float = tensor_of(node).is_floating_point()
        if not (is_float and reduced) or reduced not in (
            columns,
            rows if self._shape[2:] == () else None,
        ):
            raise Left("it reduces along other axes")
        tree = of_operand.tree
        if name_of(node) == "mean":
            count = prod(shape[axis] for axis in reduced)
            if not isinstance(count, int):
                raise Left("its count is symbolic")
            tree = apply("*", tree, 1 / count)
        sizes = of_operand.sizes or [n if isinstance(n, int) else None for n in shape]
        sizes = [
            1 if i in axes else n
            for i, n in enumerate(sizes)
            if given.get("keepdim") or i not in axes
        ]
        if sizes.count(None) + sizes.count(-1) > 1:
            raise Left("its shape is symbolic")
        reduction = Reduction(_REDUCTIONS[name_of(node)], "n" if reduced == columns else "m")
        return Member(
            tree, [-1 if n is None else n for n in sizes], (operand,), reduction=reduction
        )

    def _first_column_axis(self, shape: Sequence[Any]) -> int:
        for axis in range(len(shape) + 1):
            if same([prod(shape[axis:])], self._shape[-1:]):
                return axis
        raise Left("its axes mix the product's rows and columns")

    def _broadcast(
        self, node: Node, shape: Sequence[Any], varies: Varies, depth: int
    ) -> Expression:
        """An operand of something that has this shape, and varies so."""
        own = (1,) * (len(shape) - tensor_of(node).dim()) + tuple(tensor_of(node).shape)
        if all(map(is_one, own)):
            return self._operand(Input(node, Varies.NOT), depth)
        if same(own, shape):
            return self._operand(Input(node, varies), depth)
        split = self._first_column_axis(shape)
        if varies is Varies.WHOLLY and same(own, (*[1] * split, *shape[split:])):
            return self._operand(Input(node, Varies.BY_COLUMN), depth)
        if varies is Varies.WHOLLY and same(own, (*shape[:split], *[1] * len(shape[split:]))):
            return self._operand(Input(node, Varies.BY_ROW), depth)
        raise Left("an operand broadcasts along only some of the rows or columns")

    def _operand(self, wanted: Input, depth: int) -> Expression:
        if wanted not in self.absorbed:
            self.absorbed[wanted] = self._cheaper(wanted, depth)
        return self.absorbed[wanted]

    def _cheaper(self, wanted: Input, depth: int) -> Expression:
        """An input, or else what computes it from other inputs."""
        node, value = wanted.node, tensor_of(wanted.node)
        if node in self.members:
            raise Left("it needs the product at another element")
        is_ready = (
            self.order[node] < self.place and is_dense(value) and value.device == self._device
        )
        try:
            if is_ready and is_stored(node) and name_of(node) not in RESHAPES:
                raise Left("it is in memory anyway")
            tree = self._computed(wanted, depth + 1)
        except Left:
            if is_ready:
                return self._input(wanted)
            raise
        is_shared = len(node.users) > 1 or wanted.varies is not Varies.WHOLLY
        reads = [
            tensor_of(self.inputs[x].node)
            for x in self.inputs_of([tree])
            if self.inputs[x].varies is wanted.varies
        ]
        reads_more = len(reads) > 1 and sum(x.element_size() for x in reads) > value.element_size()
        return self._input(wanted) if is_ready and is_shared and reads_more else tree

    def _computed(self, wanted: Input, depth: int) -> Expression:
        node, name = wanted.node, name_of(wanted.node)
        if depth > _MOST_DEPTH or self.order[node] not in self._span:
            raise Left("it is too far from the product")
        if name in (*RESHAPES, "unsqueeze", "squeeze"):
            return self._operand(Input(node.args[0], wanted.varies), depth)
        shape = tensor_of(node).shape
        return pointwise.translate(node, lambda x: self._broadcast(x, shape, wanted.varies, depth))

    def _input(self, wanted: Input) -> Variable:
        dtype = dtype_of(tensor_of(wanted.node))
        if dtype.name == "fp64":
            raise Left("an operand is fp64")
        self.inputs[name := Variable(f"i{len(self.inputs)}", DTYPE_KINDS[dtype])] = wanted
        return name
