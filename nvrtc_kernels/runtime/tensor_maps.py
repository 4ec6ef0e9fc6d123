"""Encodes TMA descriptors in place, inside a kernel's argument block."""

from collections.abc import Callable
from ctypes import c_void_p
from functools import cache
from typing import Any, NamedTuple

from nvrtc_kernels.core.program import TensorMap
from nvrtc_kernels.runtime.driver import check, cu, quick_symbol

# Unless it rounds, TMA only moves bits, so an element's size is all that it needs.
_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}


class Manner(NamedTuple):
    """All of a descriptor but its shape and its address, in the driver's numbers."""

    element: int
    rank: int
    swizzle: int
    promotion: int


def manner_of(description: TensorMap) -> Manner:
    size, swizzle = description.tensor.dtype.size, description.swizzle
    element = "TFLOAT32" if description.rounds_to_tf32 else _TYPES[size]
    swizzle = description.box[-1] * size if swizzle is None else swizzle
    l2_bytes = 256 if description.is_streamed else 128
    return Manner(
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
        description.tensor.rank,
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[swizzle]}")),
        int(getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{l2_bytes}B")),
    )


def shape_code(description: TensorMap) -> str:
    return "".join(f"{description.tensor.rank}{code}" for code in "QQII")


def shape_of(description: TensorMap) -> list[int]:
    """Its extents, byte strides, box and element strides, each from the innermost axis out."""
    tensor = description.tensor.broadcast_to(description.tensor.shape)
    box = (1,) * (tensor.rank - len(description.box)) + description.box
    strides = *tensor.byte_strides[-2::-1], 0
    return [*tensor.shape[::-1], *strides, *box[::-1], *[1] * tensor.rank]


def encoder(at: int, shape_at: int, manner: Manner) -> Callable[[int], None]:
    """What encodes the descriptor, given its tensor's address. It reads the shape each time."""
    element, rank, swizzle, promotion = manner
    arrays = (c_void_p(shape_at + rank * size) for size in (0, 8, 16, 20))
    tensor = c_void_p()  # ctypes would take twice as long to convert ints for each call
    arguments = c_void_p(at), element, rank, tensor, *arrays, 0, swizzle, promotion, 0

    def encode(address: int) -> None:
        tensor.value = address
        if status := _encode_tiled()(*arguments):
            check((cu.CUresult(status),))

    return encode


@cache
def replacer() -> Any:
    """It takes a descriptor's address and its tensor's new one, and returns a status."""
    return quick_symbol("cuTensorMapReplaceAddress", c_void_p, c_void_p)


@cache
def _encode_tiled() -> Any:
    function = quick_symbol("cuTensorMapEncodeTiled")
    function.argtypes = None
    return function
