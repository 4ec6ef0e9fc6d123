"""A program's steps as the driver takes them: packed once, then patched in place."""

import ctypes
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.kernel import NO_CLUSTER
from nvrtc_kernels.core.params import TENSOR_MAP, ParamType
from nvrtc_kernels.core.program import KernelStep, MemsetStep, Scalar, Single, TensorMap
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.runtime.driver import check, cu
from nvrtc_kernels.runtime.functions import Function
from nvrtc_kernels.runtime.tensor_maps import TensorMapSlot

# Writes a buffer's address, or a scalar, to one place where a step uses it.
Patch = Callable[[Any], None]

NODE_CLUSTER = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
_GEOMETRY = [f"{level}Dim{axis}" for level in ("grid", "block") for axis in "XYZ"]


class KernelCommand:
    node_type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL

    def __init__(self, step: KernelStep, function: Function, inputs: Container[str]) -> None:
        self._function = function
        params = step.variant.params
        self._block = ctypes.create_string_buffer(params.size + TENSOR_MAP.alignment)
        start = round_up(ctypes.addressof(self._block), TENSOR_MAP.alignment)
        offsets = [0] if step.variant.is_ours else [field.offset for field in params.fields]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + each for each in offsets))

        self.patches: list[tuple[str, Patch]] = []
        for field in params.fields:
            argument, kind = step.arguments[field.name], field.type
            if isinstance(argument, list):
                kind = replace(kind, length=None)
            for i, each in enumerate(argument if isinstance(argument, list) else [argument]):
                self._place(each, kind, start + field.offset + i * kind.packer.size, inputs)

        self.starts_early = step.variant.is_ours and function.gpu_has_clusters
        self._config = function.launch_config(step.blocks, step.cluster, self.starts_early)
        self.cluster = max(step.cluster, step.variant.cluster)  # one of them is all ones
        self.enqueue: Callable[[], tuple[Any, ...]] = partial(
            cu.cuLaunchKernelEx, self._config, function.handle, ctypes.addressof(self._pointers), 0
        )

    def _place(self, value: Single, kind: ParamType, address: int, inputs: Container[str]) -> None:
        write = partial(kind.packer.pack_into, self._block, address - ctypes.addressof(self._block))
        match value:
            case TensorMap():
                self.patches.append((value.tensor.buffer, TensorMapSlot(value, address).point_at))
            case Tensor():
                self.patches.append((value.buffer, write))
            case Scalar() if value.name in inputs:
                self.patches.append((value.name, write))
            case Scalar():
                write(value.default)
            case tuple():
                write(*value)
            case int() | float() | bytes():
                write(value)

    def set_stream(self, stream: int) -> None:
        self._config.hStream = stream

    def add_node(self, graph: int) -> Any:
        node = check(cu.cuGraphAddKernelNode(graph, None, 0, self._node()))
        self._set_cluster(node)
        return node

    def update_node(self, node: int) -> None:
        check(cu.cuGraphKernelNodeSetParams(node, self._node()))
        self._set_cluster(node)

    def bare_launch(self) -> Callable[[], object]:
        """The least that launching this kernel from Python can cost, for benchmarks."""
        config, arguments = self._config, ctypes.addressof(self._pointers)
        shape = (config.gridDimX, 1, 1, config.blockDimX, 1, 1, config.sharedMemBytes)
        return lambda: cu.cuLaunchKernel(self._function.handle, *shape, 0, arguments, 0)

    def _set_cluster(self, node: Any) -> None:
        if self.cluster != NO_CLUSTER:
            value = cu.CUkernelNodeAttrValue()
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = self.cluster
            check(cu.cuGraphKernelNodeSetAttribute(node, NODE_CLUSTER, value))

    def _node(self) -> Any:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self._function.handle, ctypes.addressof(self._pointers)
        for name in (*_GEOMETRY, "sharedMemBytes"):
            setattr(node, name, getattr(self._config, name))
        return node


class MemsetCommand:
    node_type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET
    starts_early = False
    cluster = NO_CLUSTER

    def __init__(self, step: MemsetStep, context: int) -> None:
        self._context = context
        self._size = step.size
        self._address = self._stream = 0
        self.patches: list[tuple[str, Patch]] = [(step.buffer, partial(setattr, self, "_address"))]

    def set_stream(self, stream: int) -> None:
        self._stream = stream

    def enqueue(self) -> Any:
        return cu.cuMemsetD8Async(self._address, 0, self._size, self._stream)

    def add_node(self, graph: int) -> Any:
        return check(cu.cuGraphAddMemsetNode(graph, None, 0, self._node(), self._context))

    def update_node(self, node: int) -> None:
        check(cu.cuGraphMemsetNodeSetParams(node, self._node()))

    def _node(self) -> Any:
        node = cu.CUDA_MEMSET_NODE_PARAMS()
        node.dst, node.elementSize, node.width, node.height = self._address, 1, self._size, 1
        return node


Command = KernelCommand | MemsetCommand
