"""Random quantised operands, for every operator's samples."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import E8M0, FP32, DType
from nvrtc_kernels.core.scaled import (
    BLOCKS,
    LAYOUTS,
    MX_BLOCKS,
    Format,
    Scaled,
    block_name,
    scale_name,
)
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.quantize.grid import scale_shape
from nvrtc_kernels.ops.quantize.reference import tiled_offsets

UNBLOCKED = ("tensor", "matrix", "head", "row", "column")
_BLOCKS = {block_name(block): block for block in BLOCKS}
SCHEMES = (*UNBLOCKED, *_BLOCKS)


def unblocked_shape(shape: Shape, per: str) -> Shape:
    """Of the scale that is shared in this way."""
    rank = len(shape)
    batch = range(rank - 2)
    kept = {"matrix": batch, "head": [rank - 3], "row": [*batch, rank - 2]}
    kept["column"] = [*batch, rank - 1]
    return tuple(n if i in kept[per] else 1 for i, n in enumerate(shape)) if per in kept else ()


def typical_scale(data: Tensor, scheme: str) -> tuple[Tensor, Format]:
    block, name = _BLOCKS.get(scheme), scale_name(data.buffer)
    if block is None:
        return Tensor.dense(name, FP32, unblocked_shape(data.shape, scheme)), Format()
    form, dtype = (Format(block, "128x4"), E8M0) if block in MX_BLOCKS else (Format(block), FP32)
    return Tensor.dense(name, dtype, scale_shape(data.shape, form)), form


def with_scales(
    rng: np.random.Generator,
    data: NDArray[Any],
    scheme: str | None,
    octaves: int,
    exact: bool = False,
    layout: str | None = None,
) -> Scaled | NDArray[Any]:
    """Scales from 2^-octaves to 1, in any type and layout. If `exact`, they are powers of two.

    The padding of the 128x4 layout is NaN.
    """
    if scheme is None:
        return data
    block = _BLOCKS.get(scheme)
    shape = scale_shape(data.shape, Format(block)) if block else unblocked_shape(data.shape, scheme)
    dtype: DType = E8M0 if block in MX_BLOCKS or rng.random() < 0.25 else FP32
    whole = exact or dtype is E8M0
    exponents = rng.integers(0, octaves + 1, shape) if whole else rng.uniform(0, octaves, shape)
    scale = np.asarray(2.0**-exponents).astype(dtype.numpy)
    layout = (layout or str(rng.choice(LAYOUTS))) if block in MX_BLOCKS else "plain"
    if block and layout != "plain":
        offsets, size = tiled_offsets(shape, block)
        plain, scale = scale, np.full(size, np.nan, ml_dtypes.float8_e8m0fnu)
        scale[offsets] = plain
    return Scaled(data, scale, block, layout)


def uneven_normal(rng: np.random.Generator, shape: Shape, dtype: DType) -> NDArray[Any]:
    """Neighbouring runs of 16 differ widely in size, along both axes."""
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    exponents = rng.integers(-8, 9, (*shape[:-2], shape[-2] // 16 + 1, shape[-1] // 16 + 1))
    sizes = 2.0 ** exponents[..., rows // 16, columns // 16]
    values: NDArray[Any] = (rng.standard_normal(shape, np.float32) * sizes).astype(dtype.numpy)
    return values
