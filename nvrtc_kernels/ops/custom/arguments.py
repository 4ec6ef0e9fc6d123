"""Matches the arguments of a user's kernel to its parameters."""

import ctypes
import re
from typing import Any

import numpy as np

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.core.params import TENSOR_MAP, ParamType, pointer_to
from nvrtc_kernels.ops.custom.stores import written_parameters
from nvrtc_kernels.ops.custom.tensor_map import TensorMap

_POINTER = pointer_to("void")
_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)
_PARAMETER = re.compile(r"\.param\s[^,]*?\.[bsuf](\d+)\s[^,\[]*(?:\[(\d+)\])?")


def parameter_sizes(kernel: Kernel) -> list[int]:
    """In bytes, from the PTX."""
    entry = re.search(rf"\.entry\s+{re.escape(kernel.name)}\s*\(([^)]*)\)", kernel.ptx)
    declared = _PARAMETER.findall(entry[1] if entry else "")
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def written_arguments(kernel: Kernel) -> set[str]:
    return set(map(_name, written_parameters(kernel.ptx, kernel.name)))


def _name(index: int) -> str:
    return f"argument {index}"


def sort_arguments(
    kernel: Kernel, arguments: tuple[Any, ...]
) -> tuple[dict[str, ParamType], dict[str, bytes], dict[str, Any]]:
    """Each argument's type, then those that go by value, then the arrays."""
    sizes = parameter_sizes(kernel)
    if len(arguments) != len(sizes):
        raise SpecError(
            f"{kernel.name} has {len(sizes)} parameters, of {sizes} bytes, and was given "
            f"{len(arguments)} arguments. Give one for each."
        )
    types, values, arrays = {}, {}, {}
    for index, (argument, size) in enumerate(zip(arguments, sizes, strict=True)):
        name = _name(index)
        if (value := _by_value(argument, name)) is not None:
            types[name], values[name] = ParamType("", f"{len(value)}s", 1), value
        elif isinstance(argument, TensorMap):
            types[name], arrays[name] = TENSOR_MAP, argument.array
        else:
            types[name], arrays[name] = _POINTER, argument
        if types[name].packer.size != size:
            kind = "a pointer" if types[name] is _POINTER else f"a {type(argument).__name__}"
            raise SpecError(
                f"{name} is {kind} of {types[name].packer.size} bytes, but that parameter of "
                f"{kernel.name} has {size}. Give it the parameter's type."
            )
    return types, values, arrays


def _by_value(argument: Any, name: str) -> bytes | None:
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if isinstance(argument, (bytes, bytearray, *_CTYPES)):
        return bytes(argument)
    if isinstance(argument, int | float | complex):
        raise SpecError(
            f"{name} is the Python {type(argument).__name__} {argument!r}, which has no size. "
            "Give a typed scalar, such as np.int32(1) or np.float32(1)."
        )
    return bytes(_POINTER.packer.size) if argument is None else None
