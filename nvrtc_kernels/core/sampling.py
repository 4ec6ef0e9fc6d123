"""Chooses what a check looks at."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import Extent, bounds, clamp
from nvrtc_kernels.core.tensor import Shape

_EDGE_ROWS = 4


def sample_extents(
    extents: Mapping[str, Extent], reach: Mapping[str, int], rng: np.random.Generator
) -> list[dict[str, int]]:
    """The small end of every range, the large end up to `reach`, and a point between."""
    least = {name: clamp(1, extent) for name, extent in extents.items()}
    most = {name: min(bounds(extents[name])[1], low + reach[name]) for name, low in least.items()}
    between = {name: int(rng.integers(low, most[name] + 1)) for name, low in least.items()}
    points = {tuple(point.items()): point for point in (least, between, most)}
    return list(points.values())


def sample_rows(count: int, budget: int) -> NDArray[np.int64]:
    """Every row if the budget allows; else the first, the last, and one from each equal run."""
    if count <= max(budget, 4 * _EDGE_ROWS):
        return np.arange(count)
    starts = np.linspace(0, count, max(budget, 2 * _EDGE_ROWS) + 1).astype(np.int64)
    spread = np.random.default_rng(count).integers(starts[:-1], starts[1:])
    edges = np.arange(_EDGE_ROWS)
    return np.unique(np.concatenate([edges, spread, count - 1 - edges]))


def rows_by_matrix(rows: NDArray[np.int64], height: int) -> Iterator[tuple[int, slice]]:
    """Each matrix that has sampled rows, and where in `rows` those are."""
    matrices, starts = np.unique(rows // max(height, 1), return_index=True)
    return zip(matrices.tolist(), map(slice, starts, [*starts[1:], len(rows)]), strict=True)


def uneven_normal(rng: np.random.Generator, shape: Shape, dtype: DType) -> NDArray[Any]:
    """Neighbouring runs of 16 differ widely in size, along both axes."""
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    exponents = rng.integers(-8, 9, (*shape[:-2], shape[-2] // 16 + 1, shape[-1] // 16 + 1))
    sizes = 2.0 ** exponents[..., rows // 16, columns // 16]
    values: NDArray[Any] = (rng.standard_normal(shape, np.float32) * sizes).astype(dtype.numpy)
    return values
