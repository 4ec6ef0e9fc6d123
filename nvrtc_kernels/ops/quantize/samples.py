"""Random quantised operands, for every operator's samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import E8M0, FP32
from nvrtc_kernels.core.formats import BLOCKS, BY_NAME, LAYOUTS, PER
from nvrtc_kernels.core.scaled import Scaled, ScaleLayout, scale_name
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.quantize.grid import scale_shape
from nvrtc_kernels.ops.quantize.reference import tiled_offsets

SCHEMES = (*PER, *BLOCKS)  # a format, or one of the ways to batch a scale per tensor


def unblocked_shape(shape: Shape, per: str) -> Shape:
    """Of the scale that is shared in this way."""
    rank = len(shape)
    batch = range(rank - 2)
    kept = {"matrix": batch, "head": [rank - 3], "row": [*batch, rank - 2]}
    kept["column"] = [*batch, rank - 1]
    return tuple(n if i in kept[per] else 1 for i, n in enumerate(shape)) if per in kept else ()


def typical_scale(data: Tensor, scheme: str) -> tuple[Tensor, ScaleLayout]:
    own, name = BY_NAME[scheme], scale_name(data.buffer)
    form = ScaleLayout(BLOCKS.get(scheme), LAYOUTS[own.may_be_tiled])
    shape = scale_shape(data.shape, form) if form.block else unblocked_shape(data.shape, scheme)
    return Tensor.dense(name, own.scale_dtypes[0], shape), form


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
    own, block = (BY_NAME | PER)[scheme], BLOCKS.get(scheme)
    shape = unblocked_shape(data.shape, scheme)
    if block:
        shape = scale_shape(data.shape, ScaleLayout(block))
    dtype = E8M0 if FP32 not in own.scale_dtypes or rng.random() < 0.25 else FP32
    whole = exact or dtype is E8M0
    exponents = rng.integers(0, octaves + 1, shape) if whole else rng.uniform(0, octaves, shape)
    scale = np.asarray(2.0**-exponents).astype(dtype.numpy)
    layout = (layout or str(rng.choice(LAYOUTS))) if own.may_be_tiled else "plain"
    if block and layout != "plain":
        offsets, size = tiled_offsets(shape, block)
        plain, scale = scale, np.full(size, np.nan, E8M0.numpy)
        scale[offsets] = plain
    return Scaled(data, scale, block, layout)
