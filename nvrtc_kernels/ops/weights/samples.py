"""Random low-bit weights, for every operator's samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import E8M0, parse_dtype
from nvrtc_kernels.core.extents import Extent, clamp, round_up
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.weights.checkpoint import (
    N_MULTIPLE,
    digest_of_order,
    require_shape,
    usual_origin,
)
from nvrtc_kernels.ops.weights.layout import BLOCK_DEPTH
from nvrtc_kernels.ops.weights.packed import PackedWeights, Packing
from nvrtc_kernels.ops.weights.reference import Fields, pack_on_host
from nvrtc_kernels.ops.weights.scheme import Scheme


def packable(scheme: Scheme, shape: Shape, extents: tuple[Extent, Extent]) -> Shape:
    """The nearest (N, K) that the scheme can have within these extents."""
    nearest = []
    for size, extent, multiple in zip(shape, extents, (N_MULTIPLE, scheme.group_size), strict=True):
        tried = (round_up(size, multiple), size - size % multiple, size)
        nearest.append(next(each for each in tried if clamp(each, extent) == each))
    require_shape(scheme.format, nearest[0], nearest[1], group_of(scheme, nearest[1]))
    return tuple(nearest)


def group_of(scheme: Scheme, k: int) -> int:
    spans_k = scheme.group_size == BLOCK_DEPTH and k % BLOCK_DEPTH
    return k if spans_k else scheme.group_size


def random_fields(
    rng: np.random.Generator,
    scheme: Scheme,
    shape: Shape,
    octaves: int,
    exact: bool = False,
    order: NDArray[Any] | None = None,
) -> Fields:
    """Any codes, with scales from 2^-octaves to 1. If `exact`, those are powers of two."""
    *lead, n, k = shape
    group, dtype = group_of(scheme, k), parse_dtype(scheme.scale_dtype)

    def sizes(*shape: int) -> NDArray[Any]:
        exponents = rng.uniform(0, octaves, shape)
        return np.asarray(2.0 ** -(np.rint(exponents) if exact or dtype is E8M0 else exponents))

    codes = rng.integers(0, 2**scheme.format.encoding.bits, shape, np.uint8)
    scale = sizes(*lead, n, k // group).astype(dtype.numpy)
    zero = rng.integers(0, 16, scale.shape, np.uint8) if scheme.zero_points else None
    if scheme.ordered and order is None:
        order = random_order(rng, scheme, shape)
    overall = sizes(*lead).astype(np.float32) if scheme.format.has_global_scale else None
    return Fields(codes, scale, zero, order, overall)


def random_order(rng: np.random.Generator, scheme: Scheme, shape: Shape) -> NDArray[np.int32]:
    in_order = np.arange(shape[-1], dtype=np.int32) // group_of(scheme, shape[-1])
    return rng.permuted(np.broadcast_to(in_order, (*shape[:-2], shape[-1])), axis=-1)


def random_weights(
    rng: np.random.Generator,
    scheme: Scheme,
    shape: Shape,
    octaves: int,
    exact: bool = False,
    order: NDArray[Any] | None = None,
) -> PackedWeights:
    fields, packing = (
        random_fields(rng, scheme, shape, octaves, exact, order),
        Packing(scheme, *shape[-2:]),
    )
    origin = usual_origin(packing, shape[:-2], group_of(scheme, shape[-1]))
    if fields.order is not None:
        origin = origin._replace(order=digest_of_order(fields.order, origin.group))
    return pack_on_host(fields, packing, origin)
