"""Tells which library an operand is from, and takes a call's operands from any mix of them."""

import sys
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.runtime.arrays import dlpack
from nvrtc_kernels.runtime.arrays.library import HOST, Form, Library, StreamLibrary
from nvrtc_kernels.runtime.arrays.plain import Plain
from nvrtc_kernels.runtime.streams import DEFAULT_STREAM

_PLAIN = Plain()

# The types seen so far whose library has a current stream: the warm path's first look-up.
stream_libraries: dict[type, StreamLibrary] = {}


@dataclass
class Operands:
    """A call's device arrays."""

    library: Library  # the first operand's, which makes the results
    ordered_by: StreamLibrary | None  # if None, the call must finish before it returns
    addresses: list[Any] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)
    read_only: set[str] = field(default_factory=set)


def all_on_host(arrays: dict[str, Any]) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays.values())


def take_operands(arrays: dict[str, Any], stream: int | None) -> Operands:
    libraries = [_library_of(name, array) for name, array in arrays.items()]
    if not libraries:
        return Operands(_PLAIN, None)
    first = libraries[0]
    if isinstance(first, StreamLibrary) and (seen := first.inspect(arrays)):
        common_ordinal({form[0]: form[4] for form in seen[1]})
        return Operands(first, first, *seen, owners=list(arrays.values()))

    for (name, array), library in zip(arrays.items(), libraries, strict=True):
        if isinstance(library, StreamLibrary):
            library.inspect({name: array})  # for its refusals
    ordinal = common_ordinal(
        {
            name: HOST if isinstance(array, np.ndarray) else dlpack.ordinal_of(array)
            for name, array in arrays.items()
        }
    )
    if stream is None:
        stream = default_stream(first, ordinal)
    operands = Operands(first, None)
    for (name, array), library in zip(arrays.items(), libraries, strict=True):
        imported = dlpack.import_array(name, array, stream)
        operands.addresses.append(imported.address)
        operands.forms.append(imported.form)
        operands.owners += [array, imported.capsule]
        if imported.read_only or library.immutable:
            operands.read_only.add(name)
    return operands


def default_stream(library: Library, ordinal: int) -> int:
    return library.current_stream(ordinal) if isinstance(library, StreamLibrary) else DEFAULT_STREAM


def common_ordinal(ordinals: dict[str, int]) -> int:
    places = set(ordinals.values())
    if len(places) > 1 or HOST in places:
        where = ", ".join(
            f"{name} is on {'the host' if ordinal == HOST else f'GPU {ordinal}'}"
            for name, ordinal in ordinals.items()
        )
        raise SpecError(f"{where}. Put them all on one GPU, or make them all NumPy arrays.")
    return places.pop()


def _library_of(name: str, array: Any) -> Library:
    library: Library = _PLAIN
    if _is_instance(array, "torch", "Tensor"):
        library = stream_libraries[type(array)] = _pytorch()
    elif _is_instance(array, "cupy", "ndarray"):
        library = stream_libraries[type(array)] = _cupy()
    elif _is_instance(array, "jax", "Array"):
        library = _jax()
        library.require_concrete(name, array)
    elif not hasattr(array, "__dlpack_device__"):
        raise SpecError(
            f"{name} is a {type(array).__name__}. Give a PyTorch, CuPy, JAX, DLPack or NumPy array."
        )
    return library


def _is_instance(array: Any, module: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))


@cache
def _pytorch() -> StreamLibrary:
    from nvrtc_kernels.runtime.arrays.pytorch import PyTorch

    return PyTorch()


@cache
def _cupy() -> StreamLibrary:
    from nvrtc_kernels.runtime.arrays.cupy import CuPy

    return CuPy()


@cache
def _jax() -> Library:
    from nvrtc_kernels.runtime.arrays.jax import Jax

    return Jax()
