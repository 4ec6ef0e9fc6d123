"""Tells which library an operand is from, and takes a call's operands from any mix of them."""

import sys
from collections.abc import Callable, Container
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import numpy as np

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.runtime.arrays import dlpack
from nvrtc_kernels.runtime.arrays.library import HOST, Form, Library, StreamLibrary
from nvrtc_kernels.runtime.arrays.plain import PLAIN
from nvrtc_kernels.runtime.device import get_device
from nvrtc_kernels.runtime.streams import DEFAULT_STREAM

READ_ONLY = "read-only or immutable"
_NEGATED = "a view that PyTorch negates by a flag"

# The types seen so far whose library has a current stream: the warm path's first look-up.
stream_libraries: dict[type, StreamLibrary] = {}
_untraced: dict[Callable[..., Any], Any] = {}


@dataclass
class Operands:
    """A call's device arrays."""

    library: Library  # the first operand's, which makes the results
    ordered_by: StreamLibrary | None  # if None, the call must finish before it returns
    addresses: list[Any] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)
    read_only: dict[str, str] = field(default_factory=dict)  # and why


class Watch(Protocol):
    """Looks after the arrays that a launch holds."""

    def before_run(self) -> None: ...

    def require_unmoved(self) -> None: ...


def all_on_host(arrays: dict[str, Any]) -> bool:
    for name, array in arrays.items():
        if _is_instance(array, "numpy.ma", "MaskedArray"):
            raise UnsupportedError(
                f"{name} is a masked array, whose mask would be lost. Give its filled()."
            )
    return all(isinstance(array, np.ndarray) for array in arrays.values())


def take_operands(arrays: dict[str, Any], stream: int | None, may_copy: bool = False) -> Operands:
    """`may_copy` is for a call that reads its operands just once. `arrays` then gets the copies."""
    libraries = [_library_of(name, array) for name, array in arrays.items()]
    if not libraries:
        return Operands(PLAIN, None)
    first, copied = libraries[0], _resolve_negation(arrays, stream, may_copy)
    if isinstance(first, StreamLibrary) and (seen := first.inspect(arrays)):
        common_ordinal({form[0]: form[4] for form in seen[1]})
        return Operands(first, first, *seen, list(arrays.values()), copied)

    ordinal = common_ordinal(
        {
            name: HOST if isinstance(array, np.ndarray) else dlpack.ordinal_of(array)
            for name, array in arrays.items()
        }
    )
    if stream is None:
        stream = default_stream(first, ordinal)
    operands = Operands(first, None, read_only=copied)
    for (name, array), library in zip(arrays.items(), libraries, strict=True):
        imported = dlpack.import_array(name, array, stream, operands.addresses)
        operands.addresses.append(imported.address)
        operands.forms.append(imported.form)
        operands.owners += [array, imported.capsule]
        if imported.read_only or library.immutable:
            operands.read_only[name] = READ_ONLY
    return operands


def outside_dynamo(function: Callable[..., Any]) -> Any:
    """Under torch.compile a call breaks the graph, since Dynamo fails on the code behind it."""
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in _untraced:
        _untraced[function] = sys.modules["torch"].compiler.disable(function)
    return _untraced[function]


# Or Dynamo would inline it, and walk sys.modules while its own imports change that.
vars(outside_dynamo)["_torchdynamo_disable"] = True


def watch(arrays: dict[str, Any], written: Container[str]) -> Watch | None:
    if not (tensors := _pytorch_tensors(arrays)):
        return None
    from nvrtc_kernels.runtime.arrays.pytorch_binding import BoundTensors

    return BoundTensors(tensors, written)


def _pytorch_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if _is_instance(x, "torch", "Tensor")}


def _resolve_negation(arrays: dict[str, Any], stream: int | None, may_copy: bool) -> dict[str, str]:
    """A tensor such as z.conj().imag has a flag that negates what is in its memory."""
    negated = {name: x for name, x in _pytorch_tensors(arrays).items() if x.is_neg() and x.is_cuda}
    for name, x in negated.items():
        if not may_copy:
            raise UnsupportedError(f"{name} is {_NEGATED}. Bind its resolve_neg().")
        device = get_device(x.get_device())
        with nullcontext() if stream is None else _pytorch().allocating_on(stream, device):
            arrays[name] = x.resolve_neg()
    return dict.fromkeys(negated, _NEGATED)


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
    library: Library = PLAIN
    if _is_instance(array, "torch", "Tensor"):
        library = stream_libraries[type(array)] = _pytorch()
    elif _is_instance(array, "cupy", "ndarray"):
        library = stream_libraries[type(array)] = _cupy()
    elif _is_instance(array, "jax", "Array"):
        library = _jax()
    elif not hasattr(array, "__dlpack_device__"):
        raise SpecError(
            f"{name} is a {type(array).__name__}. Give a PyTorch, CuPy, JAX, DLPack or NumPy array."
        )
    library.require_concrete(name, array)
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
