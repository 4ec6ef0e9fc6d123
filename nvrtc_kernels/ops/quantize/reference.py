"""Quantising and dequantising on the host, bit for bit."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import E8M0, finfo
from nvrtc_kernels.core.scaled import Scaled

_NAN_BYTE = 0x7F  # in both FP8 types, what the GPU makes of any NaN

# The axes that share a scale, counted from the end; "head" is all but the third.
_SHARED_AXES = {"tensor": None, "matrix": (-2, -1), "row": (-1,), "column": (-2,)}


def quantize_on_host(
    x: NDArray[Any],
    dtype: np.dtype[Any],
    scale_dtype: np.dtype[Any],
    block: tuple[int, int] | None = None,
    layout: str = "plain",
    per: str | None = None,
) -> Scaled:
    values, largest = x.astype(np.float32), np.float32(finfo(dtype).max)
    with np.errstate(all="ignore"):
        amax = _block_maxima(np.abs(values), block) if block else _maxima(np.abs(values), per)
        if scale_dtype == E8M0.numpy:
            exponent = np.ceil(np.log2(amax.astype(np.float64) / largest)).clip(-127, 127)
            scale = (
                np.where(np.isfinite(amax), exponent + 127, 0xFF).astype(np.uint8).view(E8M0.numpy)
            )
        else:
            scale = np.where(amax / largest == 0, np.float32(1), amax / largest)
        quotient = values / _spread(scale, x.shape, block).astype(np.float32)
        data = np.asarray(quotient.clip(-largest, largest)).astype(dtype)
    data.view(np.uint8)[np.isnan(quotient)] = _NAN_BYTE
    if block and layout != "plain":
        offsets, size = tiled_offsets(scale.shape, block, layout)
        tiled = np.zeros(size, np.uint8)
        tiled[offsets] = scale.view(np.uint8)
        scale = tiled.view(E8M0.numpy)
    return Scaled(data, scale, block, layout)


def dequantize_on_host(scaled: Scaled, dtype: np.dtype[Any]) -> NDArray[Any]:
    values, largest = values_of(scaled), float(finfo(dtype).max)
    saturated = np.where(np.isinf(values), values, values.clip(-largest, largest))
    return saturated.astype(np.float32).astype(dtype)


def values_of(operand: Scaled | NDArray[Any]) -> NDArray[Any]:
    """A scaled operand's exact values, in float64. A plain array is left as it is."""
    if not isinstance(operand, Scaled):
        return operand
    shape, block, scale = operand.data.shape, operand.block, operand.scale
    if block and operand.layout != "plain":
        counts = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
        scale = scale.ravel(order="K")[tiled_offsets(counts, block, operand.layout)[0]]
    with np.errstate(invalid="ignore"):
        return cast(NDArray[Any], operand.data.astype(np.float64) * _spread(scale, shape, block))


def data_of(operand: Scaled | NDArray[Any]) -> NDArray[Any]:
    return cast(NDArray[Any], operand.data if isinstance(operand, Scaled) else operand)


def tiled_offsets(
    counts: tuple[int, ...], block: tuple[int, int], layout: str = "128x4"
) -> tuple[NDArray[np.int64], int]:
    """The byte at which each of a plain array of scales lies in the 128x4 layout, and its size."""
    matrices = int(np.prod(counts[:-2]))
    matrix, down, across = np.ogrid[:matrices, : counts[-2], : counts[-1]]
    r, c = (down, across) if block[0] == 1 else (across, down)
    planes, tiles = -(-r.size // 128), -(-c.size // 4)
    as_cudnn_has_v = len(counts) == 4 and (block == (32, 1)) == (layout == "128x4")
    plane = r // 128 * matrices + matrix if as_cudnn_has_v else matrix * planes + r // 128
    offsets = 512 * (plane * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    return offsets.reshape(counts), 512 * matrices * planes * tiles


def _maxima(magnitudes: NDArray[Any], per: str | None) -> NDArray[Any]:
    rank = magnitudes.ndim
    axes = (*range(rank - 3), -2, -1) if per == "head" else _SHARED_AXES[per or "tensor"]
    return np.asarray(magnitudes.max(axes, keepdims=axes is not None, initial=0))


def _block_maxima(magnitudes: NDArray[Any], block: tuple[int, int]) -> NDArray[Any]:
    for axis, side in zip((-2, -1), block, strict=True):
        starts = np.arange(0, magnitudes.shape[axis], side)
        magnitudes = np.maximum.reduceat(magnitudes, starts, axis) if side > 1 else magnitudes
    return magnitudes


def _spread(
    scale: NDArray[Any], shape: tuple[int, ...], block: tuple[int, int] | None
) -> NDArray[np.float64]:
    """Gives each element its scale."""
    wide = (scale.view(E8M0.numpy) if scale.dtype == np.uint8 else scale).astype(np.float64)
    if block is None:
        return wide
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    return wide[..., rows // block[0], columns // block[1]]
