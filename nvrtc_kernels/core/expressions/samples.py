"""Random values of any dtype, and random inputs for an expression."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import BOOL, E8M0, INT8, UINT8, DType
from nvrtc_kernels.core.expressions.binding import Coordinates
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType
from nvrtc_kernels.core.tensor import Shape

LARGEST_INTEGER = 2
_MOST_INDEXED_ELEMENTS = 2**22


def random_values(
    rng: np.random.Generator, shape: Shape, dtype: DType, exact: bool
) -> NDArray[Any]:
    """Normal, or small integers if `exact`."""
    values: NDArray[Any]
    if dtype is E8M0:
        values = 2.0 ** rng.integers(-LARGEST_INTEGER, LARGEST_INTEGER + 1, shape)
    elif exact or dtype.numpy.kind in "iub":
        most = 127 if dtype is INT8 and not exact else 1 if dtype is BOOL else LARGEST_INTEGER
        values = rng.integers(0 if dtype in (BOOL, UINT8) else -most, most + 1, shape, np.int8)
    else:
        values = rng.standard_normal(shape, np.float64 if dtype.size == 8 else np.float32)
    return np.asarray(values).astype(dtype.numpy)


def random_input(
    rng: np.random.Generator,
    declared: InputType,
    whole: Shape,
    coordinates: Coordinates,
    exact: bool = False,
) -> Any:
    values = random_values(rng, input_shape(declared, whole, coordinates), declared.dtype, exact)
    return values.item() if declared.axes is None else values


def input_shape(declared: InputType, whole: Shape, coordinates: Coordinates) -> Shape:
    """An indexed input covers most of `whole`, so that some indices lie outside it."""
    axes = declared.axes or ()
    if INDEXED in axes:
        side = min(max(whole) * 15 // 16 + 1, int(_MOST_INDEXED_ELEMENTS ** (1 / len(axes))))
        return (side,) * len(axes)
    kept = [axis for name in axes for axis in range(len(whole))[coordinates[name]]]
    shape = tuple(extent if axis in kept else 1 for axis, extent in enumerate(whole))
    return shape[min(kept, default=len(shape)) :]
