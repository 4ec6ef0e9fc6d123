"""Random values of any dtype, and random inputs for an expression."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import BOOL, E8M0, INT8, UINT8, DType
from nvrtc_kernels.core.expressions.binding import Coordinates, extents_of
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType
from nvrtc_kernels.core.expressions.parse import Formula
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


def random_inputs(
    rng: np.random.Generator,
    declared: Mapping[str, InputType],
    shapes: Mapping[str, Shape],
    exact: bool = False,
) -> dict[str, Any]:
    values = {
        name: random_values(rng, shapes[name], x.dtype, exact) for name, x in declared.items()
    }
    return {name: x.item() if declared[name].axes is None else x for name, x in values.items()}


def input_shapes(
    declared: Mapping[str, InputType],
    formulas: Sequence[Formula],
    whole: Shape,
    coordinates: Coordinates,
) -> dict[str, Shape]:
    """An axis that a coordinate indexes has that one's extent. Others are a little short."""
    extents, needed = extents_of(whole, coordinates), defaultdict[tuple[str, int], int](int)
    for name, axis, place in (each for formula in formulas for each in formula.plain_indices):
        if place.id in extents:
            needed[name, axis] = max(needed[name, axis], extents[place.id])
    shapes = {name: _shape(each, whole, coordinates) for name, each in declared.items()}
    return {
        name: tuple(needed.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _shape(declared: InputType, whole: Shape, coordinates: Coordinates) -> Shape:
    """An indexed input covers most of `whole`, so that some indices lie outside it."""
    axes = declared.axes or ()
    if INDEXED in axes:
        side = min(max(whole) * 15 // 16 + 1, int(_MOST_INDEXED_ELEMENTS ** (1 / len(axes))))
        return (side,) * len(axes)
    kept = [axis for name in axes for axis in range(len(whole))[coordinates[name]]]
    shape = tuple(extent if axis in kept else 1 for axis, extent in enumerate(whole))
    return shape[min(kept, default=len(shape)) :]
