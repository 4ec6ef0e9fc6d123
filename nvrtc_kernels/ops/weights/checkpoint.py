"""Reads a checkpoint's shapes and dtypes, and refuses tensors that do not fit their format."""

import hashlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import E8M0, FP32, INT32, INT64, UINT8, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.core.weight_formats import WeightFormat
from nvrtc_kernels.ops.weights.layout import BLOCK_DEPTH
from nvrtc_kernels.ops.weights.packed import Origin, Packing, Part, Wrapper
from nvrtc_kernels.ops.weights.scheme import Scheme

N_MULTIPLE = 8
MX_BLOCK_BYTES = 16  # gpt-oss gives these an axis of their own


def read_checkpoint(
    own: WeightFormat,
    tensors: Tensors,
    read_order: Callable[[], NDArray[Any]] | None,
    has_number: bool,
) -> Wrapper:
    """`has_number` says that the global scale is a Python number. With no `read_order`, only the
    shapes are checked."""
    data, scale = tensors["data"], tensors["scale"]
    _require_parts(own, [*tensors, *["global_scale"] * has_number])
    _require_dtype(own, data, own.data.dtypes)
    _require_dtype(own, scale, own.scale.dtypes)
    *lead, n, k = _shape_of_weights(own, data, scale)
    groups = scale.shape[-2 if own.scale.transposed else -1]
    context = f"{own.name} data of shape {data.shape} holds weights of {(*lead, n, k)}"
    if scale.shape != (*lead, *own.scale.shape(n, groups)) or (k and (not groups or k % groups)):
        wanted = ("K / group", n) if own.scale.transposed else (n, "K / group")
        listed = ", ".join(map(str, (*lead, *wanted)))
        raise SpecError(f"scale has shape {scale.shape}, but {context}. Give ({listed}).")
    group = k // groups if k else own.group_sizes[0]
    require_shape(own, n, k, group)

    if zero := tensors.get("zero"):
        assert own.zero
        _require_dtype(own, zero, own.zero.dtypes)
        if zero.shape != (expected := (*lead, *own.zero.shape(n, groups))):
            raise SpecError(f"zero has shape {zero.shape}, but {context}. Give {expected}.")
    if overall := tensors.get("global_scale"):
        _require_dtype(own, overall, (FP32,))
        is_for_each = overall.shape[: len(lead)] == tuple(lead) and overall.size == prod(lead)
        if overall.size != 1 and not is_for_each:
            raise SpecError(
                f"global_scale has shape {overall.shape}, but {context}. Give one number, or one "
                "for each matrix."
            )
    digest = ""
    if order := tensors.get("order"):
        _require_dtype(own, order, (INT32, INT64))
        if order.shape not in ((k,), (*lead, k)):
            raise SpecError(f"order has shape {order.shape}, but {context}. Give {(k,)}.")
        digest = digest_of_order(read_order(), group) if read_order else ""

    parts = [Part(name, x.dtype.name, x.shape) for name, x in tensors.items()]
    parts += [Part("global_scale", FP32.name, ())] * has_number
    dtype = E8M0 if scale.dtype is UINT8 else scale.dtype
    scheme = Scheme(own.name, kept_group(own, group), dtype.name, bool(zero), bool(digest))
    return Wrapper(Packing(scheme, n, k), Origin(group, tuple(parts), digest))


def usual_origin(packing: Packing, lead: Shape, group: int) -> Origin:
    """Of weights that come from no checkpoint: the tensors that one would have."""
    scheme, n, k = packing.scheme, packing.n, packing.k
    own, groups = scheme.format, k // group
    parts = [
        Part("data", own.data.dtypes[0].name, (*lead, *own.data.shape(n, k))),
        Part("scale", scheme.scale_dtype, (*lead, *own.scale.shape(n, groups))),
    ]
    if own.zero and scheme.zero_points:
        parts.append(Part("zero", own.zero.dtypes[0].name, (*lead, *own.zero.shape(n, groups))))
    parts += [Part("order", INT32.name, (*lead, k))] * scheme.ordered
    parts += [Part("global_scale", FP32.name, lead)] * own.has_global_scale
    return Origin(group, tuple(parts))


def dense_part(name: str, part: Part) -> Tensor:
    return Tensor.dense(name, parse_dtype(part.dtype), part.shape)


def kept_group(own: WeightFormat, group: int) -> int:
    return group if group in own.group_sizes else BLOCK_DEPTH


def require_shape(own: WeightFormat, n: int, k: int, group: int) -> None:
    if max(n, k) > MAX_EXTENT:
        raise SpecError(f"The weights have N = {n} and K = {k}. Keep each within {MAX_EXTENT:,}.")
    if n % N_MULTIPLE:
        raise SpecError(f"The weights have N = {n}. Pad them to a multiple of {N_MULTIPLE} rows.")
    if group not in own.group_sizes and not (own.is_integer and group == k):
        sizes = [*map(str, sorted(own.group_sizes)), *[f"K = {k}"] * own.is_integer]
        raise SpecError(f"The group size is {group}, but {own.name} has {' or '.join(sizes)}.")
    for multiple in (group, own.data.fields_per_element[1]):
        if k % multiple:
            raise SpecError(f"The weights have K = {k}, which is not a multiple of {multiple}.")


def _require_parts(own: WeightFormat, given: Sequence[str]) -> None:
    if own.needs_zero and "zero" not in given:
        raise SpecError(f"{own.name} weights have zero points. Give zero, the checkpoint's qzeros.")
    if own.has_global_scale and "global_scale" not in given:
        raise SpecError(f"{own.name} weights have a global_scale. Give it, even if it is 1.")
    takes = {"zero": own.zero, "order": own.is_integer, "global_scale": own.has_global_scale}
    for name in (name for name in given if not takes.get(name, True)):
        raise SpecError(f"{name} is given, but {own.name} weights have none. Leave it out.")


def _require_dtype(own: WeightFormat, tensor: Tensor, allowed: Sequence[DType]) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(map(str, allowed))
        raise SpecError(f"{tensor.buffer} is {tensor.dtype}, but in {own.name} it is {names}.")


def _shape_of_weights(own: WeightFormat, data: Tensor, scale: Tensor) -> Shape:
    shape = data.shape
    if own.name == "mxfp4" and data.rank == scale.rank + 1 > 2 and shape[-1] == MX_BLOCK_BYTES:
        shape = (*shape[:-2], shape[-2] * MX_BLOCK_BYTES)
    if min(len(shape), scale.rank) < 2:
        raise SpecError(
            f"data has shape {data.shape} and scale has {scale.shape}. Give each two axes or more."
        )
    rows, columns = shape[-2:][:: -1 if own.data.transposed else 1]
    down, across = own.data.fields_per_element
    return *shape[:-2], rows * down, columns * across


def digest_of_order(order: NDArray[Any], group: int) -> str:
    """It is empty if the columns are in order, as most checkpoints' are."""
    in_order = np.arange(order.shape[-1]) // group
    if (np.sort(order) != in_order).any():
        raise SpecError(
            f"order must name each group, from 0 to {in_order[-1]}, for exactly {group} columns. "
            "Give the checkpoint's g_idx."
        )
    is_in_order = (order == in_order).all()
    return "" if is_in_order else hashlib.sha256(order.astype(np.int64).tobytes()).hexdigest()
