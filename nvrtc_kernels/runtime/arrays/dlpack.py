"""Reads and writes DLPack capsules."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from nvrtc_kernels.core import dtypes
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.runtime.arrays.library import HOST, Form, placement
from nvrtc_kernels.runtime.streams import LEGACY_STREAM

CUDA = 2
_DEVICE_TYPES = (CUDA, 13)  # 13 is managed memory
_READ_ONLY = 1
_VERSIONED = b"dltensor_versioned"

_TYPE_CODES = {
    **dict.fromkeys((dtypes.INT8, dtypes.INT32, dtypes.INT64), 0),
    dtypes.UINT8: 1,
    **dict.fromkeys((dtypes.FP16, dtypes.FP32, dtypes.FP64), 2),
    dtypes.BF16: 4,
    dtypes.BOOL: 6,
    dtypes.E4M3: 10,
    dtypes.E5M2: 12,
    dtypes.E8M0: 14,
}
_DTYPES = {(code, 8 * dtype.size, 1): dtype for dtype, code in _TYPE_CODES.items()}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    )


class Imported(NamedTuple):
    address: int
    form: Form
    read_only: bool
    capsule: object  # never consumed: it frees the producer's tensor when it goes


def ordinal_of(array: Any) -> int:
    device_type, ordinal = array.__dlpack_device__()
    return int(ordinal) if device_type in _DEVICE_TYPES else HOST


def import_array(name: str, array: Any, stream: int, earlier: list[int]) -> Imported:
    """The producer makes `stream` wait for its contents. `earlier` are the addresses so far."""
    try:
        try:
            capsule = array.__dlpack__(stream=stream or LEGACY_STREAM, max_version=(1, 1))
        except TypeError:  # how a producer from before DLPack 1.0 answers
            capsule = array.__dlpack__(stream=stream or LEGACY_STREAM)
    except BufferError as error:
        raise SpecError(f"{name} cannot be shared through DLPack: {error}") from error
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    kind = (tensor.code, tensor.bits, tensor.lanes)
    dtype = _DTYPES.get(kind, "DLPack type {} of {} bits in {} lanes".format(*kind))
    if tensor.strides:
        strides = tuple(tensor.strides[: tensor.ndim])
    else:
        strides = Tensor.dense(name, dtypes.UINT8, shape).strides
    if not tensor.data and all(shape):
        raise SpecError(f"{name} has shape {shape}, but no memory. Give an array that has values.")
    address = tensor.data + tensor.byte_offset
    form = (name, shape, strides, dtype, tensor.device_id, placement(address, earlier))
    return Imported(address, form, bool(flags & _READ_ONLY), capsule)


def export_array(
    tensor: Tensor, address: int, ordinal: int, owner: object, max_version: Any
) -> object:
    # NumPy makes the capsule and we relabel it. Its deleters are C, so unlike ctypes callbacks they
    # are safe on any thread, during an exception and at exit.
    capsule = tensor.numpy_view(address, owner).__dlpack__(max_version=max_version)
    exported, _ = _open(capsule)
    exported.device_type, exported.device_id = CUDA, ordinal
    exported.code = _TYPE_CODES[tensor.dtype]
    return capsule


def _open(capsule: object) -> tuple[_DLTensor, int]:
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == _VERSIONED:
        managed = _Versioned.from_address(pointer)
        return managed.tensor, managed.flags
    return _DLTensor.from_address(pointer), 0
