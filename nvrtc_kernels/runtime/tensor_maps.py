"""Encodes TMA descriptors in place, inside a kernel's argument block."""

import ctypes
from typing import Any

from nvrtc_kernels.core.params import TENSOR_MAP
from nvrtc_kernels.core.program import TensorMap
from nvrtc_kernels.runtime.driver import check, cu

# Unless it rounds, TMA only moves bits, so an element's size is all that it needs.
_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}


class TensorMapSlot:
    """Encoded for its first address. After that, only the address is replaced."""

    def __init__(self, description: TensorMap, host_address: int) -> None:
        self._description = description
        self._map = cu.CUtensorMap(_ptr=host_address)
        self._encoded = False

    def point_at(self, address: int) -> None:
        if self._encoded:
            reply = cu.cuTensorMapReplaceAddress(self._map, address)
            if reply[0]:
                check(reply)
        else:
            encoded = _encode(self._description, address)
            ctypes.memmove(self._map.getPtr(), encoded.getPtr(), TENSOR_MAP.packer.size)
            self._encoded = True


def _encode(description: TensorMap, address: int) -> Any:
    tensor = description.tensor.broadcast_to(description.tensor.shape)
    box = (1,) * (tensor.rank - len(description.box)) + description.box
    swizzle = box[-1] * tensor.dtype.size if description.swizzle is None else description.swizzle
    element = "TFLOAT32" if description.rounds_to_tf32 else _TYPES[tensor.dtype.size]
    l2_bytes = 256 if description.is_streamed else 128
    return check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            tensor.rank,
            address,
            [cu.cuuint64_t(extent) for extent in reversed(tensor.shape)],
            [cu.cuuint64_t(stride) for stride in reversed(tensor.byte_strides[:-1] or (0,))],
            [cu.cuuint32_t(extent) for extent in reversed(box)],
            [cu.cuuint32_t(1)] * tensor.rank,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[swizzle]}"),
            getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{l2_bytes}B"),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
