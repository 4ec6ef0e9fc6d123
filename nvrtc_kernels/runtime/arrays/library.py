"""What we need from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nvrtc_kernels.core.dtypes import UINT8, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.device import Device, get_device

HOST = -1  # in place of a GPU's ordinal

# An operand's name, shape, strides in elements, dtype, GPU, and `placement`.
# It is a bare tuple of the library's own values, because every call builds and hashes these.
Form = tuple[str, Any, Any, Any, int, int]

# Makes a result, and returns it with its address.
Allocator = Callable[[], tuple[Any, int]]


class Library(ABC):
    immutable = False

    @abstractmethod
    def allocator(self, tensor: Tensor, device: Device) -> Allocator:
        """Makes arrays laid out as `result_layout` said."""

    def require_concrete(self, name: str, array: Any) -> None:  # noqa: B027
        """Refuses an array that is not simply memory on one device."""

    def result_layout(self, wanted: Tensor) -> Tensor:
        return wanted

    def allocating_on(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        """Tells the library's allocator which stream its next arrays are used on."""
        return nullcontext()

    def scratch(self, size: int, ordinal: int) -> tuple[Any, int]:
        """So many bytes: their owner, and their address."""
        return self.allocator(Tensor.dense("scratch", UINT8, (size,)), get_device(ordinal))()

    def release_scratch(self, owner: Any, stream: int) -> None:
        """Returns once the owner may be dropped. The work that uses it is on the stream."""
        streams.synchronize(stream)

    def pools_capture(self, capture: int) -> bool:
        """Whether what is allocated and freed in this stream capture stays the graph's."""
        return False


class StreamLibrary(Library):
    """A library with a current stream, in whose order it also frees memory."""

    current_stream: Callable[[int], int]  # from a GPU's ordinal

    @abstractmethod
    def inspect(self, arrays: dict[str, Any]) -> tuple[list[Any], list[Form]] | None:
        """The arrays' addresses and forms, or None unless all can be used as they are."""

    def release_scratch(self, owner: Any, stream: int) -> None:
        pass

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Tells the library that a call changes these in place."""


def placement(address: int, earlier: Sequence[int]) -> int:
    """The bytes past an aligned address. They are negated if the operand before starts at that
    one, and ALIGNMENT is added if it starts at this one."""
    offset = address % ALIGNMENT
    if address in earlier[-1:]:
        return offset + ALIGNMENT
    return -offset if address - offset in earlier[-1:] else offset


def tensor_of(form: Form, before: str | None = None) -> Tensor:
    name, shape, strides, given_dtype, _, offset = form
    dtype = parse_dtype(given_dtype, f"The dtype of {name}")
    if offset % dtype.size:
        raise SpecError(f"{name} starts partway through a {dtype} element. Copy it first.")
    follows = before if offset == -dtype.size else None
    place = offset % ALIGNMENT == 0, follows, before if offset >= ALIGNMENT else None
    return Tensor(name, dtype, tuple(shape), tuple(strides), *place)


def tensors_of(forms: Sequence[Form]) -> dict[str, Tensor]:
    names = [None, *(form[0] for form in forms)]
    return {form[0]: tensor_of(form, name) for form, name in zip(forms, names, strict=False)}


def element_strides(name: str, array: Any) -> tuple[int, ...]:
    """For libraries that count strides in bytes."""
    size = array.itemsize
    if any(stride % size for stride, n in zip(array.strides, array.shape, strict=True) if n > 1):
        raise SpecError(
            f"{name} has byte strides {array.strides}, which split its elements. Copy it first."
        )
    return tuple([stride // size for stride in array.strides])
