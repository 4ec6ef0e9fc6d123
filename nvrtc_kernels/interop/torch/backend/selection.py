"""Chooses how much of a region to fuse, so that the least is read and written in all.

Costs are in bytes for each element of the product. What our kernel moves is partly hidden under
its MMAs. Its arithmetic is not, and ten instructions take about as long as a byte.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

from torch.fx import Node

from nvrtc_kernels.core.expressions.inputs import MOST_INPUTS
from nvrtc_kernels.core.expressions.simplify import simplified
from nvrtc_kernels.core.expressions.tree import (
    MOST_INLINED,
    Variable,
    count_instructions,
    count_uses,
)
from nvrtc_kernels.interop.torch.backend.nodes import name_of, tensor_of
from nvrtc_kernels.interop.torch.backend.pointwise import CASTS
from nvrtc_kernels.interop.torch.backend.regions import Region, Varies
from nvrtc_kernels.interop.torch.backend.traffic import RESHAPES, is_generated, is_stored, readers
from nvrtc_kernels.ops.gemm.results import MOST_RESULTS

_OUR_SHARE, _INSTRUCTION, _REDUCTION = 0.5, 0.05, 0.25
_MOST_WHOLE_INPUTS = 3  # that fit in registers beside the accumulators
_PAST_A_LIMIT = 100


def choose_results(region: Region) -> list[Node]:
    """The nodes that the product's kernel should give. From the whole region, it keeps dropping
    whichever node, with all that follows it, saves the most."""
    costs = _Costs(region)
    roots = {each.node for each in region.products}
    chosen = frozenset(costs.computing)
    while options := [chosen - costs.following[x] for x in costs.computing if x in chosen - roots]:
        best = min(options, key=costs.total)
        if costs.total(best) > costs.total(chosen):
            break
        chosen = best
    return costs.results(min(frozenset(roots), chosen, key=costs.total))


class _Costs:
    def __init__(self, region: Region) -> None:
        self._region, members = region, region.members
        self._source: dict[Node, Node] = {}  # the node that each merely views or widens, or itself
        for node, member in members.items():
            self._source[node] = self._source[member.operands[0]] if self._is_free(node) else node
        self.computing = [node for node in members if self._source[node] is node]
        self._users: dict[Node, set[Node]] = {node: set() for node in self.computing}
        self._stored, self._read_again, self._needed = set[Node](), set[Node](), set[Node]()
        for node in members:
            for user in node.users:
                self._note_use(self._source[node], user)
        self.following: dict[Node, set[Node]] = {}
        for node in reversed(self.computing):
            self.following[node] = {node}.union(*map(self.following.get, self._users[node]))  # type: ignore[arg-type]

        # Inductor reads these whatever we do, in a kernel that could share the load.
        inside = {*members, *(each.node for each in region.absorbed)}
        shared = [
            tree
            for (node, _), tree in region.absorbed.items()
            for user in readers(node)
            if user not in inside and is_generated(user) and region.order[user] > region.place
        ]
        self._read_anyway = set(region.inputs_of(shared))
        self.total: Callable[[Any], float] = cache(self._total)

    def _is_free(self, node: Node) -> bool:
        operands = self._region.members[node].operands
        if name_of(node) in CASTS and not is_stored(node):
            given, made = tensor_of(operands[0]), tensor_of(node)
            return bool(made.is_floating_point() and made.element_size() > given.element_size())
        return name_of(node) in RESHAPES

    def _note_use(self, node: Node, user: Node) -> None:
        if user in self._source:
            self._users[node] |= {self._source[user]} - {node}
            return
        self._needed.add(node)
        is_view = getattr(user.target, "is_view", False)
        for each in readers(user) if is_view else [user]:
            (self._read_again if is_generated(each) else self._stored).add(node)

    def results(self, chosen: Collection[Node]) -> list[Node]:
        own = (node for node in self.computing if node in chosen)
        return [x for x in own if x in self._needed or not self._users[x].issubset(chosen)]

    def _total(self, chosen: frozenset[Node]) -> float:
        region, results = self._region, self.results(chosen)
        trees = [region.members[node].tree for node in results]
        inputs, rest = region.inputs_of(trees), [x for x in self.computing if x not in chosen]
        instructions = count_instructions(count_uses(simplified(trees)))
        reductions = sum(bool(region.members[node].reduction) for node in results)
        ours = _OUR_SHARE * (self._bytes(results) + self._input_bytes(inputs))
        ours += _INSTRUCTION * instructions + _REDUCTION * reductions

        crossing = [x for x in results if x in self._read_again or not self._users[x] <= chosen]
        read = self._read_anyway.union(*(region.members[node].inputs for node in rest))
        theirs = self._bytes(crossing) + self._input_bytes(read)
        theirs += self._bytes(node for node in rest if node in self._stored)
        theirs += self._input_bytes(filter(self._would_not_be_written, inputs))

        whole = sum(region.inputs[each].varies is Varies.WHOLLY for each in inputs)
        counts = len(results), len(inputs), whole, instructions
        limits = MOST_RESULTS, MOST_INPUTS, _MOST_WHOLE_INPUTS, MOST_INLINED
        excess = sum(max(count - limit, 0) for count, limit in zip(counts, limits, strict=True))
        return ours + theirs + _PAST_A_LIMIT * excess

    def _would_not_be_written(self, name: Variable) -> bool:
        node = self._region.inputs[name].node
        return is_generated(node) and len(node.users) == 1

    def _bytes(self, nodes: Iterable[Node]) -> int:
        matrices = (node for node in nodes if not self._region.members[node].reduction)
        return sum(tensor_of(node).element_size() for node in matrices)

    def _input_bytes(self, names: Iterable[Variable]) -> int:
        inputs = (self._region.inputs[name] for name in names)
        return sum(tensor_of(x.node).element_size() for x in inputs if x.varies is Varies.WHOLLY)
