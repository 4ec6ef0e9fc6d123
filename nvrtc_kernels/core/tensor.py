"""A strided view of a named buffer: all that lowering knows about an operand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import round_up

Shape = tuple[int, ...]

ALIGNMENT = 16  # bytes: what TMA asks of addresses and strides


@dataclass(frozen=True)
class Tensor:
    """Starts at the address that `buffer` has at launch. Strides count elements."""

    buffer: str
    dtype: DType
    shape: Shape
    strides: Shape
    aligned: bool = True  # whether that address is a multiple of ALIGNMENT
    follows: str | None = None  # an aligned buffer that starts one element before it
    starts_with: str | None = None  # another buffer at the same address

    @classmethod
    def dense(
        cls,
        buffer: str,
        dtype: DType,
        shape: Shape,
        order: Sequence[int] | None = None,
        row_multiple: int = 1,
    ) -> Self:
        """Lays the axes out in `order`, outermost first, padding the innermost to a multiple."""
        strides = [0] * len(shape)
        stride = 1
        for depth, axis in enumerate(reversed(range(len(shape)) if order is None else order)):
            strides[axis] = stride
            stride *= round_up(max(shape[axis], 1), 1 if depth else row_multiple)
        return cls(buffer, dtype, shape, tuple(strides))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def byte_strides(self) -> Shape:
        return tuple(stride * self.dtype.size for stride in self.strides)

    @property
    def span(self) -> tuple[int, int]:
        """The byte offsets of the lowest element and of the end of the highest."""
        if self.size == 0:
            return 0, 0
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.byte_strides, strict=True)]
        return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + self.dtype.size

    @property
    def order(self) -> Shape:
        """The axes as they lie in memory, outermost first."""
        return tuple(sorted(range(self.rank), key=lambda axis: -abs(self.strides[axis])))

    @property
    def meaningful_order(self) -> list[int]:
        """As `order`, but an axis whose stride means nothing keeps its place."""
        strides = self.broadcast_to(self.shape).strides
        meaningful = (axis for axis in self.order if strides[axis])
        return [next(meaningful) if stride else axis for axis, stride in enumerate(strides)]

    def with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> Self:
        place = self.aligned, self.follows, self.starts_with
        return type(self)(self.buffer, self.dtype, tuple(shape), tuple(strides), *place)

    def permuted(self, order: Sequence[int]) -> Self:
        return self.with_axes([self.shape[i] for i in order], [self.strides[i] for i in order])

    def transposed(self) -> Self:
        """Swaps the last two axes."""
        return self.permuted((*range(self.rank - 2), -1, -2))

    def broadcasts_to(self, shape: Shape) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return self.rank <= len(shape) and all(own in (1, wanted) for own, wanted in pairs)

    def broadcast_to(self, shape: Shape) -> Self:
        """Also zeroes the stride of every axis of size 1, where it means nothing."""
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.with_axes(shape, [0] * (len(shape) - self.rank) + own)

    def without_repeats(self) -> Self:
        """Shrinks each broadcast axis to one element."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.with_axes([n if stride else min(n, 1) for n, stride in axes], self.strides)

    def numpy_view(self, address: int, owner: object = None) -> NDArray[Any]:
        """This view at `address`, as unsigned integers. Never read one of device memory."""
        interface = {
            "version": 3,
            "data": (address, False),
            "shape": self.shape,
            "strides": self.byte_strides,
            "typestr": f"<u{self.dtype.size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


Tensors = Mapping[str, Tensor]  # of a call, by name


def is_first_columns(view: Tensor, whole: Tensor) -> bool:
    """Whether `view` is `whole[..., :n]`."""
    if view.starts_with != whole.buffer or view.dtype is not whole.dtype or not view.rank:
        return False
    if view.shape[:-1] != whole.shape[:-1] or view.shape[-1:] > whole.shape[-1:]:
        return False
    return view.broadcast_to(view.shape).strides == whole.broadcast_to(whole.shape).strides


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drops axes of size 1, and joins neighbours that every set of strides walks as one."""
    extents: list[int] = []
    steps: list[Shape] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        step = tuple(each[axis] for each in strides)
        if steps and steps[-1] == tuple(stride * extent for stride in step):
            extents[-1] *= extent
            steps[-1] = step
        else:
            extents.append(extent)
            steps.append(step)
    return tuple(extents), [tuple(step[i] for step in steps) for i in range(len(strides))]
