"""Kernels loaded on a GPU, and the geometry that they are launched with."""

import ctypes
from math import prod
from typing import Any

from nvrtc_kernels.core.errors import DeviceError, SpecError
from nvrtc_kernels.core.kernel import Dim3, Kernel, Variant, dim3
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.runtime.driver import check, cu, require_driver_for

_ATTRIBUTE_BYTES = 72  # of a CUlaunchAttribute

_LOAD_REMEDIES = {
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "Build it for that, or for compute_XX.",
    "CUDA_ERROR_INVALID_PTX": "Build it for that.",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "The driver is older than NVRTC, so build it for that.",
}


class LoadedKernel:
    """Its module is never unloaded, because any graph may still name it."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        require_driver_for(f"The NVRTC that built {kernel.name}", kernel.nvrtc_version)
        self.gpu_has_clusters = target.has_clusters
        # The cubin if there is one: a driver older than NVRTC cannot read the PTX.
        reply = cu.cuModuleLoadData(kernel.cubin or kernel.ptx.encode() + b"\0")
        if remedy := _LOAD_REMEDIES.get(reply[0].name):
            raise DeviceError(
                f"{kernel.name} was built for {kernel.target}, and cannot be loaded on this "
                f"GPU, which is {target.name}. {remedy}"
            )
        self.handle = check(cu.cuModuleGetFunction(check(reply), kernel.name.encode()))
        self.most_threads = self._attribute("MAX_THREADS_PER_BLOCK")
        self.most_shared_bytes = target.shared_bytes - self._attribute("SHARED_SIZE_BYTES")
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(self.handle, most, self.most_shared_bytes))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(check(cu.cuFuncGetAttribute(attribute, self.handle)))


class Function:
    def __init__(self, loaded: LoadedKernel, variant: Variant) -> None:
        for field, value, most in (
            ("block", prod(dim3(variant.threads)), loaded.most_threads),
            ("shared_bytes", variant.shared_bytes, loaded.most_shared_bytes),
        ):
            if value > most:
                raise SpecError(
                    f"{field} is {value:,}, too large for {variant.name} on this GPU. "
                    f"Use at most {most:,}."
                )
        self.handle, self.gpu_has_clusters = loaded.handle, loaded.gpu_has_clusters
        self.variant, self.starts_early = variant, variant.is_ours and loaded.gpu_has_clusters
        self._attributes: dict[Dim3, Any] = {}  # by cluster. Launch configs point into these.
        self._resident: dict[Dim3, int] = {}

    def attributes(self, cluster: Dim3) -> tuple[int, int]:
        """The address of a launch's attributes, and their number.

        `cluster` is for a kernel that was built without one.
        """
        has_cluster = prod(cluster) > 1
        if has_cluster and not self.gpu_has_clusters:
            raise SpecError(f"cluster is {cluster}, but this GPU has none. Leave it out.")
        each = [_early_start()] * self.starts_early + [_cluster(cluster)] * has_cluster
        packed = b"".join(ctypes.string_at(x.getPtr(), _ATTRIBUTE_BYTES) for x in each)
        kept = self._attributes.setdefault(cluster, ctypes.create_string_buffer(packed))
        return ctypes.addressof(kept), len(each)

    def grid(self, blocks: int | Dim3, cluster: Dim3) -> Dim3:
        size = prod(cluster) * self.variant.cluster_size
        if not isinstance(blocks, int) or size <= 2:
            return dim3(blocks)
        # Large clusters leave some SMs unused, and a block that had to queue would run late.
        if cluster not in self._resident:
            config = cu.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = dim3(self.variant.threads)
            config.sharedMemBytes = self.variant.shared_bytes
            if prod(cluster) > 1:
                config.attrs, config.numAttrs = [_cluster(cluster)], 1
            self._resident[cluster] = check(cu.cuOccupancyMaxActiveClusters(self.handle, config))
        return min(blocks, size * max(1, self._resident[cluster])), 1, 1


def _early_start() -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _cluster(size: Dim3) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    dims = attribute.value.clusterDim
    dims.x, dims.y, dims.z = size
    return attribute
