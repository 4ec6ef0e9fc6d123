"""Commands as a chain of explicit graph nodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, starmap
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.kernel import NO_CLUSTER, Dim3
from nvrtc_kernels.runtime import edges, streams
from nvrtc_kernels.runtime.commands import NODE_CLUSTER, Command, KernelCommand
from nvrtc_kernels.runtime.device import get_device
from nvrtc_kernels.runtime.driver import check, cu, read_handle

_SAME_SHAPE = (
    "An update may change addresses, scalars and kernels, but not the list of steps. Extents and "
    "alignment decide which copies and memsets a call needs; make a new graph for this one."
)


def graph_handle(graph: Any) -> int:
    if not (handle := read_handle(graph)):
        raise SpecError(f"graph is {graph!r}. Give a CUgraph, or its handle as an int.")
    return handle


def populate(graph: int, commands: Sequence[Command]) -> None:
    if count := check(cu.cuGraphGetNodes(graph))[-1]:
        raise SpecError(
            f"graph already has {count} nodes. Populate an empty one, and add that as a child."
        )
    steps = [(command, command.add_node(graph)) for command in commands]
    for (first, source), (second, sink) in pairwise(steps):
        edges.add(graph, int(source), int(sink), _overlap(first, second))


def update(graph: int, commands: Sequence[Command]) -> None:
    """Changes nothing unless the graph has the shape that `populate` would give it."""
    chain = _chain(graph)
    kinds = [check(cu.cuGraphNodeGetType(node)) for node in chain]
    _require_shape(list(map(_step_name, kinds, chain.values())), commands)
    if (have := list(map(_cluster_of, chain))) != (need := _clusters(commands)):
        raise SpecError(
            f"The graph's steps have the clusters {have}, but the update's have {need}, and the "
            "driver cannot change those. Make a new graph, or set the cluster in the plan's config."
        )
    for node, command in zip(chain, commands, strict=True):
        command.update_node(node)


class ExecutableGraph:
    """A graph of our own, instantiated. The context of its commands must be current."""

    def __init__(self, ordinal: int, commands: Sequence[Command], owners: object) -> None:
        self._ordinal, self._owners = ordinal, owners
        self._instantiate(commands)
        self._launched = streams.new_event()

    def launch(self, stream: int) -> None:
        check(cu.cuGraphLaunch(self._handle, stream))
        check(cu.cuEventRecord(self._launched, stream))

    def update(self, commands: Sequence[Command], owners: object) -> None:
        _require_shape(self._shape, commands)
        if _clusters(commands) != self._clusters:
            self.replace(commands, owners)
            return
        with _populated(commands) as graph:
            status, *_ = cu.cuGraphExecUpdate(self._handle, graph)
        if status == cu.CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
            raise SpecError("The driver cannot update this graph to these kernels. Make a new one.")
        check((status,))
        self._change_owners(owners)

    def replace(self, commands: Sequence[Command], owners: object) -> None:
        # Only one executable's launches keep their order. This fails if their context is gone.
        cu.cuEventSynchronize(self._launched)
        old = self._handle
        self._instantiate(commands)
        cu.cuGraphExecDestroy(old)
        self._change_owners(owners)

    def destroy(self) -> None:
        with get_device(self._ordinal):  # any other context may be gone by now
            cu.cuGraphExecDestroy(self._handle)
            self._retire_owners()

    def _instantiate(self, commands: Sequence[Command]) -> None:
        with _populated(commands) as graph:
            self._handle = check(cu.cuGraphInstantiate(graph, 0))
        self._shape, self._clusters = _shape(commands), _clusters(commands)

    def _change_owners(self, owners: object) -> None:
        self._retire_owners()
        self._owners, self._launched = owners, streams.new_event()

    def _retire_owners(self) -> None:
        # An executable's launches run in order, so the last one's event covers them all.
        owners, self._owners = self._owners, None
        streams.hold_until(self._launched, self, owners)
        streams.release_finished()


@contextmanager
def _populated(commands: Sequence[Command]) -> Iterator[int]:
    graph = int(check(cu.cuGraphCreate(0)))
    try:
        populate(graph, commands)
        yield graph
    finally:
        cu.cuGraphDestroy(graph)


def _chain(graph: int) -> dict[int, bool]:
    """The nodes in order, and whether each may overlap the one before."""
    count = check(cu.cuGraphGetNodes(graph))[-1]
    nodes = [int(node) for node in check(cu.cuGraphGetNodes(graph, count))[0]]
    found = edges.read(graph)
    following = {edge.source: edge.sink for edge in found}
    chain = list(set(nodes) - set(following.values()))[:1]
    while chain and chain[-1] in following:
        chain.append(following[chain[-1]])
    if len(chain) != count:
        raise SpecError("graph is not a chain of nodes. Give one that populate_graph filled.")
    early = {edge.sink for edge in found if edge.is_programmatic}
    return {node: node in early for node in chain}


def _clusters(commands: Sequence[Command]) -> list[Dim3]:
    """`cuGraphExecUpdate` cannot take a cluster away: it keeps the old one, and drops blocks."""
    return [command.cluster for command in commands]


def _cluster_of(node: int) -> Dim3:
    status, value = cu.cuGraphKernelNodeGetAttribute(node, NODE_CLUSTER)
    if status:  # it is a memset, or the GPU has no clusters
        return NO_CLUSTER
    return value.clusterDim.x or 1, value.clusterDim.y or 1, value.clusterDim.z or 1


def _overlap(first: Command, second: Command) -> bool:
    return isinstance(first, KernelCommand) and second.starts_early and edges.have_data()


def _step_name(node_type: Any, early: bool) -> str:
    """An edge's type is fixed, so a kernel that does not wait must never get an early start."""
    return "early " * early + str(node_type.name).removeprefix("CU_GRAPH_NODE_TYPE_").lower()


def _shape(commands: Sequence[Command]) -> list[str]:
    early = [False, *starmap(_overlap, pairwise(commands))]
    return list(map(_step_name, (command.node_type for command in commands), early))


def _require_shape(have: list[str], commands: Sequence[Command]) -> None:
    if have != (need := _shape(commands)):
        raise SpecError(f"The graph's steps are {have}, but the update's are {need}. {_SAME_SHAPE}")
