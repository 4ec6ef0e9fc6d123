"""Low-bit weights on the host: a checkpoint's tensors, our layout, and their values, bit for bit.

Each format is spelled out here again, so that a slip in the table of formats cannot hide.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import E4M3, E8M0, parse_dtype
from nvrtc_kernels.ops.weights.packed import Origin, PackedWeights, Packing
from nvrtc_kernels.ops.weights.scheme import Scheme

Array = NDArray[Any]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # that a word's nibbles hold
_GPTQ_ONES = np.uint32(0x11111111)
_GPTQ_LIKE = ("gptq", "gptq_v2", "awq")


class Fields(NamedTuple):
    """Weights of (..., N, K), with an element for each code, scale and zero point."""

    codes: Array  # uint8, in the order of the weights' own columns
    scale: Array
    zero: Array | None = None
    order: Array | None = None  # (..., K)
    global_scale: Array | None = None  # (...)


def values_of_fields(fields: Fields, name: str) -> NDArray[np.float64]:
    codes, groups = fields.codes, fields.scale.shape[-1]
    order = np.arange(codes.shape[-1]) * groups // max(codes.shape[-1], 1)
    order = np.broadcast_to(
        order if fields.order is None else fields.order[..., None, :], codes.shape
    )
    if name.endswith("fp4"):
        steps = _E2M1[codes]
    elif name == "int8":
        steps = codes.view(np.int8).astype(np.float64)
    else:
        steps = codes - (
            8.0 if fields.zero is None else 1.0 * np.take_along_axis(fields.zero, order, -1)
        )
    overall = 1 if fields.global_scale is None else fields.global_scale[..., None, None]
    with np.errstate(invalid="ignore"):
        values = steps * np.take_along_axis(fields.scale.astype(np.float64), order, -1) * overall
    return np.asarray(values)


def values_of_packed(weights: PackedWeights) -> NDArray[np.float64]:
    values = values_of_fields(unpack_on_host(weights._bytes, weights._packing), weights.format)
    return values.mT if weights._transposed else values


# A checkpoint's tensors.


def from_checkpoint(name: str, given: Mapping[str, Any]) -> Fields:
    data, scale, zero = given["data"], given["scale"], given.get("zero")
    if name == "awq":
        codes, zero = (_nibbles(x, _AWQ_COLUMNS).mT for x in (data, given["zero"]))
    elif name in _GPTQ_LIKE:
        zero = _nibbles(given["zero"].view(np.uint32) + _GPTQ_ONES * (name == "gptq")).mT
        codes = _nibbles(data.mT)
    elif name == "int4":
        codes, zero = _nibbles(data), None if zero is None else _nibbles(zero.mT).mT
    elif name == "int8":
        codes = data.view(np.uint8)
    else:
        codes = _nibbles(data.reshape(*scale.shape[:-1], np.prod(data.shape[scale.ndim - 1 :])))
    scale = scale.mT if name in _GPTQ_LIKE else scale.view(E8M0.numpy) if name == "mxfp4" else scale
    lead, order, overall = codes.shape[:-2], given.get("order"), given.get("global_scale")
    if order is not None:
        order = np.broadcast_to(order, (*lead, codes.shape[-1]))
    if overall is not None:
        overall = np.resize(np.asarray(overall, np.float32), lead)
    return Fields(codes, scale, zero, order, overall)


def to_checkpoint(name: str, fields: Fields) -> dict[str, Array]:
    codes, scale, zero = fields[:3]
    if name == "awq":
        assert zero is not None
        data, zero = (_words(x.mT, np.int32, _AWQ_COLUMNS) for x in (codes, zero))
    elif name in _GPTQ_LIKE:
        assert zero is not None
        zero = (_words(zero.mT, np.uint32) - _GPTQ_ONES * (name == "gptq")).view(np.int32)
        data = _words(codes, np.int32).mT
    elif name == "int4":
        data, zero = _words(codes, np.int32), None if zero is None else _words(zero.mT, np.int32).mT
    else:
        data = codes.view(np.int8) if name == "int8" else _words(codes, np.uint8)
    stored = fields._replace(codes=data, scale=scale.mT if name in _GPTQ_LIKE else scale, zero=zero)
    pairs = zip(("data", *Fields._fields[1:]), stored, strict=True)
    return {part: np.array(x, order="C") for part, x in pairs if x is not None}


def _nibbles(words: Array, columns: list[int] | None = None) -> Array:
    """The last axis grows."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    split = np.stack([raw & 15, raw >> 4], -1).reshape(*words.shape, 2 * words.itemsize)
    split = split[..., np.argsort(columns)] if columns else split
    return split.reshape(*words.shape[:-1], 2 * raw.shape[-1])


def _words(nibbles: Array, dtype: Any, columns: list[int] | None = None) -> Array:
    if columns:
        eights = nibbles.reshape(*nibbles.shape[:-1], nibbles.shape[-1] // 8, 8)
        nibbles = eights[..., columns].reshape(nibbles.shape)
    words: Array = np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(dtype)
    return words


# Our layout. N is cut into (block, half, row), and K into (step, unit, word, ...) or (step, group).

_CODE_AXES = {
    4: ((2, 4, 2, 4, 2), (0, 4, 1, 5, 3, 8, 6, 9, 7, 2)),
    8: ((4, 2, 2, 4, 2), (0, 4, 1, 5, 3, 8, 6, 7, 9, 2)),
}
_GROUP_AXES = (0, 4, 1, 3, 5, 2)


def pack_on_host(fields: Fields, packing: Packing, origin: Origin | None = None) -> PackedWeights:
    scheme, n, k = packing.scheme, packing.n, packing.k
    lead, bits = fields.codes.shape[:-2], scheme.format.encoding.bits
    count, down, steps = int(np.prod(lead)), -(-n // 16), -(-k // 128)
    rows = np.arange(16 * down).clip(max=n - 1)
    groups = np.arange(128 * steps // scheme.group_size).clip(max=fields.scale.shape[-1] - 1)

    def as_blocks(matrices: Array, across: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        cut = matrices[..., rows, :].reshape(count, down, 2, 8, steps, *across).transpose(axes)
        return np.ascontiguousarray(cut).reshape(count, steps, down, 16 * int(np.prod(across)))

    codes = fields.codes
    trailer: list[Array] = [np.zeros((count, 4), np.float32)]
    trailer[0][:, 0] = 1 if fields.global_scale is None else fields.global_scale.ravel()
    if scheme.ordered:
        assert fields.order is not None
        columns = np.argsort(fields.order, stable=True)
        codes = np.take_along_axis(codes, columns[..., None, :], -1)
        trailer += [x.astype(np.int32).reshape(count, k) for x in (columns, np.argsort(columns))]
    padded = np.zeros((*lead, n, 128 * steps), np.uint8)
    padded[...] = 8 * (scheme.weights == "int4") if fields.zero is None else fields.zero[..., -1:]
    padded[..., :k] = codes
    blocks = as_blocks(padded, *_CODE_AXES[bits])
    pieces = [_words(blocks, np.uint8) if bits == 4 else blocks]
    for each in (x for x in (fields.scale, fields.zero) if x is not None):
        across = (128 // scheme.group_size,)
        pieces.append(as_blocks(each[..., groups], across, _GROUP_AXES).view(np.uint8))
    body = np.concatenate(pieces, -1)
    runs = [body.reshape(count, int(np.prod(body.shape[1:]))), *(x.view(np.uint8) for x in trailer)]
    joined = np.concatenate(runs, -1)
    whole = np.pad(joined, [(0, 0), (0, -joined.shape[1] % 128)])
    return PackedWeights(whole.reshape(*lead, 1, whole.shape[1]), packing, origin or Origin(0, ()))


def unpack_on_host(raw: Array, packing: Packing) -> Fields:
    """A group that spans K comes back repeated, or else as the last of those."""
    scheme, n, k = packing.scheme, packing.n, packing.k
    lead, bits, dtype = raw.shape[:-2], scheme.format.encoding.bits, parse_dtype(scheme.scale_dtype)
    count, down, steps, per_step = (
        int(np.prod(lead)),
        -(-n // 16),
        -(-k // 128),
        128 // scheme.group_size,
    )
    sizes = np.cumsum([256 * bits, 16 * per_step * dtype.size, 16 * per_step * scheme.zero_points])
    body, trailer = np.split(raw.reshape(count, raw.shape[-1]), [steps * down * sizes[-1]], -1)
    pieces = [
        x.copy() for x in np.split(body.reshape(count, steps, down, sizes[-1]), sizes[:2], -1)
    ]

    def as_matrices(blocks: Array, across: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        cut = blocks.reshape(np.take((count, down, 2, 8, steps, *across), axes))
        width = steps * int(np.prod(across))
        return cut.transpose(np.argsort(axes)).reshape(*lead, 16 * down, width)[..., :n, :]

    def per_group(blocks: Array) -> Array:
        groups = k // scheme.group_size if k % scheme.group_size == 0 else 1
        return as_matrices(blocks, (per_step,), _GROUP_AXES)[..., :groups]

    codes = as_matrices(_nibbles(pieces[0]) if bits == 4 else pieces[0], *_CODE_AXES[bits])[..., :k]
    words, order = trailer.copy().view(np.int32), None
    if scheme.ordered:
        positions = words[:, 4 + k : 4 + 2 * k].reshape(*lead, k)
        codes = np.take_along_axis(codes, positions[..., None, :], -1)
        order = positions // scheme.group_size
    zero = per_group(pieces[2]) if scheme.zero_points else None
    overall = words[:, 0].view(np.float32).reshape(lead) if scheme.format.has_global_scale else None
    return Fields(codes, per_group(pieces[1].view(dtype.numpy)), zero, order, overall)


# Rounding to nearest, in fp32.


@np.errstate(all="ignore")
def quantize_on_host(w: Array, scheme: Scheme, group: int) -> Fields:
    """Of finite weights."""
    x = w.astype(np.float32).reshape(*w.shape[:-1], w.shape[-1] // group, group)
    above, below = (np.abs(side.max(-1, initial=0)) for side in (x, -x))
    amax, dtype, overall = np.maximum(above, below), parse_dtype(scheme.scale_dtype).numpy, None
    most = np.float32(255 if scheme.weights == "int8" else 15)
    if scheme.weights == "mxfp4":
        exponent = np.ceil(np.log2(amax.astype(np.float64) / 6)).clip(-127, 127)
        scale = (exponent + 127).astype(np.uint8).view(dtype)
    elif scheme.weights == "nvfp4":
        overall = np.asarray(amax.max((-2, -1), initial=0) / np.float32(6 * 448))
        overall = np.where(overall == 0, np.float32(1), overall)
        scale = (amax / (6 * overall[..., None, None])).clip(max=448).astype(E4M3.numpy)
    else:
        scale = (above / most + below / most if scheme.zero_points else amax / (most / 2)).astype(
            dtype
        )
    unit = scale.astype(np.float32) * (1 if overall is None else overall[..., None, None])
    unit = np.where(unit > 0, unit, np.float32(np.inf))
    steps, zero = x / unit[..., None], np.rint(below / unit).clip(max=most)
    if scheme.weights.endswith("fp4"):
        # Of two values that are as near, the even code comes first.
        tried = np.array([0, 2, 4, 6, 1, 3, 5, 7])
        codes = tried[np.abs(np.abs(steps)[..., None] - _E2M1[tried]).argmin(-1)] + 8 * (steps < 0)
    elif scheme.weights == "int8":
        codes = np.rint(steps).clip(-128, 127).astype(np.int8)
    else:
        codes = (np.rint(steps) + (zero[..., None] if scheme.zero_points else 8)).clip(0, 15)
    zeros = zero.astype(np.uint8) if scheme.zero_points else None
    return Fields(codes.astype(np.uint8).reshape(w.shape), scale, zeros, None, overall)
