"""A frame's steps, one by one, as nodes of a graph. Each keeps the frame alive."""

from collections.abc import Callable
from typing import Any

from nvrtc_kernels.core.kernel import NO_CLUSTER
from nvrtc_kernels.runtime.driver import check, cu
from nvrtc_kernels.runtime.frame import Enqueue, Frame
from nvrtc_kernels.runtime.packing import MEMSET, KernelPlace

NODE_CLUSTER = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
_GEOMETRY = [f"{level}Dim{axis}" for level in ("grid", "block") for axis in "XYZ"]


class KernelCommand:
    node_type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL

    def __init__(self, frame: Frame, place: KernelPlace, enqueue: Enqueue) -> None:
        self._frame, self._function, self.enqueue = frame, place.function.handle, enqueue
        self._config = cu.CUlaunchConfig(frame.address + place.config)
        self._parameters = frame.address + place.parameters
        self.starts_early, self.cluster = place.function.starts_early, place.cluster

    def add_node(self, graph: int) -> Any:
        node = check(cu.cuGraphAddKernelNode(graph, None, 0, self._node()))
        self._set_cluster(node)
        return node

    def update_node(self, node: int) -> None:
        check(cu.cuGraphKernelNodeSetParams(node, self._node()))
        self._set_cluster(node)

    def bare_launch(self) -> Callable[[], object]:
        """The least that launching this kernel from Python can cost, for benchmarks."""
        config, function, parameters = self._config, self._function, self._parameters
        shape = (config.gridDimX, 1, 1, config.blockDimX, 1, 1, config.sharedMemBytes)
        return lambda: cu.cuLaunchKernel(function, *shape, 0, parameters, 0)

    def _set_cluster(self, node: Any) -> None:
        if self.cluster != NO_CLUSTER:
            value = cu.CUkernelNodeAttrValue()
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = self.cluster
            check(cu.cuGraphKernelNodeSetAttribute(node, NODE_CLUSTER, value))

    def _node(self) -> Any:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self._function, self._parameters
        for name in (*_GEOMETRY, "sharedMemBytes"):
            setattr(node, name, getattr(self._config, name))
        return node


class MemsetCommand:
    node_type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET
    starts_early = False
    cluster = NO_CLUSTER

    def __init__(self, frame: Frame, offset: int, enqueue: Enqueue) -> None:
        self._context, self.enqueue = frame.packing.context, enqueue
        self._address, _, self._size, _ = MEMSET.unpack_from(frame.memory, offset)

    def add_node(self, graph: int) -> Any:
        return check(cu.cuGraphAddMemsetNode(graph, None, 0, self._node(), self._context))

    def update_node(self, node: int) -> None:
        check(cu.cuGraphMemsetNodeSetParams(node, self._node()))

    def _node(self) -> Any:
        node = cu.CUDA_MEMSET_NODE_PARAMS()
        node.dst, node.elementSize, node.width, node.height = self._address, 1, self._size, 1
        return node


Command = KernelCommand | MemsetCommand


def commands_of(frame: Frame) -> list[Command]:
    return [
        MemsetCommand(frame, x, enqueue) if isinstance(x, int) else KernelCommand(frame, x, enqueue)
        for x, enqueue in zip(frame.packing.steps, frame.enqueues, strict=True)
    ]
