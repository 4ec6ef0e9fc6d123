"""Values laid out in memory in every way that users' arrays can be."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor

MARGIN = 64  # elements on each side of a view


def poison(dtype):
    return 113 if dtype.kind in "iub" else np.nan


def cast(values, dtype):
    """As a kernel does: to nearest even, and saturating for integers and FP8."""
    if dtype.kind == "i":
        values = np.rint(np.nan_to_num(values)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    elif dtype.itemsize == 1 and dtype.kind != "b":
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values, -largest, largest)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


@dataclass
class Placed:
    """A view of `storage`, which is poison wherever the view is not."""

    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"Placed({self.storage.dtype}, {self.offset}, {self.shape}, {self.strides})")

    @property
    def byte_offset(self):
        return self.offset * self.storage.itemsize

    @property
    def view(self):
        strides = [stride * self.storage.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.storage.dtype, self.storage, self.byte_offset, strides)

    def tensor(self, name):
        aligned = self.byte_offset % ALIGNMENT == 0
        return Tensor(name, parse_dtype(self.storage.dtype), self.shape, self.strides, aligned)

    def untouched_outside_view(self):
        rest = Placed(self.storage.copy(), self.offset, self.shape, self.strides)
        rest.view[...] = poison(self.storage.dtype)
        return np.array_equal(
            rest.storage, np.full_like(rest.storage, poison(rest.storage.dtype)), equal_nan=True
        )


@st.composite
def placements(draw, shape, dtype, writable=False, often_swapped=(-2, -1), repeatable=None):
    """Half are as TMA likes them. The rest may be shifted, padded, stepped, flipped or repeated."""
    dtype, rank = parse_dtype(dtype).numpy, len(shape)
    repeatable = () if writable else repeatable or range(rank)
    unit = max(8, ALIGNMENT // dtype.itemsize)
    awkward = draw(st.booleans())

    def sometimes(*oddities):
        return draw(st.sampled_from([0] * 2 * len(oddities) + list(oddities))) if awkward else 0

    order = list(range(rank))
    if sometimes(True):
        order = draw(st.permutations(order))
    elif rank > 1 and draw(st.booleans()):
        first, second = often_swapped
        order[first], order[second] = order[second], order[first]
    strides, stride = [0] * rank, sometimes(2) or 1
    for depth, axis in enumerate(reversed(order)):
        strides[axis] = stride * (sometimes(-1) or 1)
        if shape[axis] == 1:
            strides[axis] = sometimes(1, 4609) or stride
        elif axis in repeatable and sometimes(True) and sometimes(True):
            strides[axis] = 0
        stride *= max(shape[axis], 1)
        stride += sometimes(1, 3) or (-stride % unit if depth == 0 else 0)
    reach = [max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True)]
    below = -sum(r for r in reach if r < 0)
    offset = MARGIN + below + -below % unit + sometimes(1, 4)
    size = offset + sum(r for r in reach if r > 0) + 1 + MARGIN
    return Placed(np.full(size, poison(dtype), dtype), offset, tuple(shape), tuple(strides))


def dense_placed(array):
    """A copy of a contiguous array, in either order."""
    array = np.asarray(array)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Placed(array.ravel("K").copy(), 0, array.shape, strides)
