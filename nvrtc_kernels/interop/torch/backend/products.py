"""Replaces a graph's matrix products, each with as much of what follows as is worth fusing."""

import operator
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch.fx import Graph, Node, map_arg

from nvrtc_kernels.core.expressions.simplify import simplified
from nvrtc_kernels.core.expressions.tree import Expression, Variable, count_uses, substitute
from nvrtc_kernels.core.expressions.unparse import unparse
from nvrtc_kernels.interop.torch.backend import suitability
from nvrtc_kernels.interop.torch.backend.building import rehearse
from nvrtc_kernels.interop.torch.backend.nodes import Left, may_mutate, name_of, same, tensor_of
from nvrtc_kernels.interop.torch.backend.regions import Input, Product, Region, Varies
from nvrtc_kernels.interop.torch.backend.selection import choose_results
from nvrtc_kernels.interop.torch.backend.traffic import RESHAPES
from nvrtc_kernels.interop.torch.gemm_operator import flat_arguments, gemm_operator
from nvrtc_kernels.ops.gemm.epilogue import PAIR

aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default


class _Fusion(NamedTuple):
    region: Region
    results: list[Node]

    @property
    def trees(self) -> list[Expression]:
        return [self.region.members[node].tree for node in self.results]

    @property
    def is_product_alone(self) -> bool:
        return self.results == [self.region.products[0].node]


def replace_products(graph: Graph) -> tuple[list[str], list[str]]:
    """Returns the epilogue of each that it replaced, and a reason for each that it left."""
    rewriter = _Rewriter(graph)
    for node in [node for node in graph.nodes if node.target in _PRODUCTS]:
        rewriter.visit(node)
    rewriter.finish()
    return rewriter.taken, rewriter.left


class _Rewriter:
    """A product that fuses nothing waits until the end, since a later one may want it in a pair."""

    def __init__(self, graph: Graph) -> None:
        self.taken: list[str] = []
        self.left: list[str] = []
        self._graph, self._waiting = graph, dict[Node, Product]()
        self._order = {node: i for i, node in enumerate(graph.nodes)}
        mutations = (i for node, i in self._order.items() if may_mutate(node))
        self._mutations = [-1, *mutations, len(self._order)]

    def visit(self, node: Node) -> None:
        try:
            product = _product_of(node)
            suitability.require_operands(tensor_of(product.a), tensor_of(product.b))
        except Left as reason:
            self.left.append(f"{name_of(node)}, since {reason}")
            return
        self._waiting[node] = product
        if not config.emulate_precision_casts:  # which asks for every rounding of eager mode
            with suppress(Left):
                fusion = self._fusion([product])
                if not fusion.is_product_alone:
                    self._replace(self._paired(fusion) or fusion)

    def finish(self) -> None:
        for node in list(self._waiting):
            try:
                self._replace(_Fusion(self._region([_product_of(node)]), [node]))
            except Left as reason:
                self.left.append(f"{name_of(node)}, since {reason}")

    def _region(self, products: list[Product]) -> Region:
        after = bisect(self._mutations, self._order[products[-1].node])
        span = range(self._mutations[after - 1] + 1, self._mutations[after])
        if self._order[products[0].node] not in span:
            raise Left("something is changed in place between the two")
        return Region(products, self._order, span)

    def _fusion(self, products: list[Product]) -> _Fusion:
        region = self._region(products)
        return _Fusion(region, choose_results(region))

    def _paired(self, fusion: _Fusion) -> _Fusion | None:
        """If the epilogue reads another product of the same rows, one kernel can do both."""
        region, (product,) = fusion.region, fusion.region.products
        for name in region.inputs_of(fusion.trees):
            other = region.inputs[name].node
            if other not in self._waiting or not _can_pair(first := _product_of(other), product):
                continue
            with suppress(Left):
                pair = self._fusion([first, product])
                fused = _ancestors(pair)
                users = (user for node in fused for user in node.users if user not in fused)
                is_late_enough = all(self._order[user] > region.place for user in users)
                if is_late_enough and {x.cpp for x in _variables(pair.trees)} >= set(PAIR):
                    return pair
        return None

    def _replace(self, fusion: _Fusion) -> None:
        region, results = fusion
        last, used = region.products[-1], region.inputs_of(fusion.trees)
        suitability.require_speed(tensor_of(last.a), tensor_of(last.b))
        numbered: dict[Expression, Expression] = {
            name: Variable(f"x{i}", name.kind) for i, name in enumerate(used)
        }
        texts = unparse(simplified([substitute(tree, numbered) for tree in fusion.trees]))
        reductions = (region.members[node].reduction for node in results)
        epilogue = ", ".join(
            f"{x}({text})" if x else text for x, text in zip(reductions, texts, strict=True)
        )
        options: dict[str, Any] = {
            "epilogue": epilogue,
            "out_dtype": [tensor_of(x).dtype for x in results],
        }

        known = set(self._graph.nodes)
        with self._graph.inserting_before(last.node):
            inputs = {f"x{i}": self._as_input(region.inputs[x], last) for i, x in enumerate(used)}
            factors = [last.a, *(each.b for each in region.products)]
            fused = self._call(gemm_operator.operator, *flat_arguments(factors, inputs, options))
            parts = [self._call(operator.getitem, fused, i) for i in range(len(results))]
        added = [node for node in self._graph.nodes if node not in known]
        try:
            rehearse(gemm_operator, fused)
        except Left:
            self._erase(added)
            raise
        self._order |= dict.fromkeys(added, region.place - 1)
        for node, part in zip(results, parts, strict=True):
            node.replace_all_uses_with(self._restored(node, part, region))
        self._erase(
            sorted(
                {*region.members, *(x.node for x in region.absorbed)}, key=self._order.__getitem__
            )
        )
        for each in region.products:
            del self._waiting[each.node]
        self.taken.append(f"gemm({epilogue})")

    def _as_input(self, given: Input, product: Product) -> Node:
        """A view that broadcasts to the result."""

        def size(node: Node, axis: int) -> Any:
            value = tensor_of(node).shape[axis]
            return value if isinstance(value, int) else self._call(aten.sym_size.int, node, axis)

        rank = tensor_of(product.a).dim()
        if given.varies in (Varies.NOT, Varies.BY_COLUMN):
            return self._call(
                aten.reshape.default, given.node, [] if given.varies is Varies.NOT else [-1]
            )
        rows = [size(product.a, axis) for axis in range(rank - 1)]
        columns = size(product.b, rank - 1) if given.varies is Varies.WHOLLY else 1
        return self._call(aten.reshape.default, given.node, [*rows, columns])

    def _restored(self, node: Node, part: Node, region: Region) -> Node:
        """A result, in the shape of the node that it stands for."""
        if (sizes := region.members[node].sizes) is None:
            return part
        last = max(node, region.products[-1].node, key=self._order.__getitem__)
        with self._graph.inserting_before(last):
            view = self._call(aten.reshape.default, part, sizes)
        self._order[view] = self._order[last] - 1
        return view

    def _call(self, target: Any, *arguments: Any) -> Node:
        node = self._graph.call_function(target, arguments)
        values = map_arg(arguments, lambda each: each.meta["val"])
        with detect_fake_mode(values):
            node.meta["val"] = target(*values)
        return node

    def _erase(self, nodes: Sequence[Node]) -> None:
        """Those that nothing uses. They are all pure, and in the graph's order."""
        for node in reversed(nodes):
            if not node.users and node.op == "call_function":
                self._graph.erase_node(node)


def _product_of(node: Node) -> Product:
    *bias, a, b = node.args
    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    return Product(node, a, b, bias[0] if bias else None, alpha, beta)


def _can_pair(first: Product, second: Product) -> bool:
    def source(node: Node) -> Node:
        return source(node.args[0]) if name_of(node) in RESHAPES else node

    (a, b), (other_a, other_b) = ((tensor_of(x.a), tensor_of(x.b)) for x in (first, second))
    is_alike = same(
        (*a.shape, *b.shape, *b.stride()), (*other_a.shape, *other_b.shape, *other_b.stride())
    )
    return is_alike and source(first.a) is source(second.a)


def _ancestors(fusion: _Fusion) -> set[Node]:
    """The members that it computes, and the views of those."""
    found = set(fusion.results)
    for node, member in reversed(fusion.region.members.items()):
        found |= set(member.operands) if node in found else set()
    return found


def _variables(trees: Sequence[Expression]) -> list[Variable]:
    return [node for node in count_uses(trees) if isinstance(node, Variable)]
