"""Commands as a chain of explicit graph nodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.commands import Command, KernelCommand
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import check, cu, outside_capture, read_handle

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
        edge = cu.CUgraphEdgeData()
        if isinstance(first, KernelCommand) and isinstance(second, KernelCommand):
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        check(_with_edge_data("cuGraphAddDependencies")(graph, [source], [sink], [edge], 1))


def update(graph: int, commands: Sequence[Command]) -> None:
    """Changes nothing unless the graph has the shape that `populate` would give it."""
    nodes = _chain(graph)
    _require_shape([check(cu.cuGraphNodeGetType(node)) for node in nodes], commands)
    for node, command in zip(nodes, commands, strict=True):
        command.update_node(node)


class ExecutableGraph:
    """A graph of our own, instantiated once. The device's context must be current."""

    def __init__(self, device: Device, commands: Sequence[Command], owners: object) -> None:
        self._device, self._owners = device, owners
        self._shape = [command.node_type for command in commands]
        with _populated(commands) as graph:
            self._handle = check(cu.cuGraphInstantiate(graph, 0))
        self._launched = streams.new_event()

    def launch(self, stream: int) -> None:
        check(cu.cuGraphLaunch(self._handle, stream))
        check(cu.cuEventRecord(self._launched, stream))

    def update(self, commands: Sequence[Command], owners: object) -> None:
        _require_shape(self._shape, commands)
        with _populated(commands) as graph:
            status, *_ = cu.cuGraphExecUpdate(self._handle, graph)
        if status == cu.CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
            raise SpecError("The driver cannot update this graph to these kernels. Make a new one.")
        check((status,))
        self._retire_owners()
        self._owners, self._launched = owners, streams.new_event()

    def destroy(self) -> None:
        with self._device, outside_capture():
            cu.cuGraphExecDestroy(self._handle)
            self._retire_owners()

    def _retire_owners(self) -> None:
        # An executable's launches run in order, so the last one's event covers them all.
        owners, self._owners = self._owners, None
        streams.hold_until(self._launched, self, owners)
        streams.release_finished()


@contextmanager
def _populated(commands: Sequence[Command]) -> Iterator[int]:
    with outside_capture():
        graph = int(check(cu.cuGraphCreate(0)))
        try:
            populate(graph, commands)
            yield graph
        finally:
            cu.cuGraphDestroy(graph)


def _chain(graph: int) -> list[int]:
    count = check(cu.cuGraphGetNodes(graph))[-1]
    nodes = [int(node) for node in check(cu.cuGraphGetNodes(graph, count))[0]]
    get_edges = _with_edge_data("cuGraphGetEdges")
    edge_count = check(get_edges(graph))[-1]
    sources, sinks, *_ = check(get_edges(graph, edge_count))
    following = dict(zip(map(int, sources), map(int, sinks), strict=True))
    chain = list(set(nodes) - set(following.values()))[:1]
    while chain and chain[-1] in following:
        chain.append(following[chain[-1]])
    if len(chain) != count:
        raise SpecError("graph is not a chain of nodes. Give one that populate_graph filled.")
    return chain


def _require_shape(shape: list[Any], commands: Sequence[Command]) -> None:
    wanted = [command.node_type for command in commands]
    if shape != wanted:
        have, need = ([kind.name.split("TYPE_")[1].lower() for kind in s] for s in (shape, wanted))
        raise SpecError(f"The graph's steps are {have}, but the update's are {need}. {_SAME_SHAPE}")


def _with_edge_data(name: str) -> Any:
    """CUDA 13 dropped the suffix."""
    return getattr(cu, f"{name}_v2", None) or getattr(cu, name)
