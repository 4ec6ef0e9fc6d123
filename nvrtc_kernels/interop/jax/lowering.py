"""Lowers the primitive to an XLA custom call, and builds its kernels.

The call's scratch memory is one more result, which XLA can reuse as soon as it ends.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir.dialects import stablehlo

from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.interop.jax import ffi, launching
from nvrtc_kernels.interop.jax.request import Request


def lower(context: Any, *values: Any, request: Request) -> list[Any]:
    """XLA's arrays have no strides. So that nothing is copied, the call takes its operands from
    before any transposes, and its results are transposed afterwards, where XLA can fuse that."""
    devices = launching.devices_of(context.module_context)
    sources, operands = [], []
    for value, x in zip(values, request.describe(context.avals_in), strict=True):
        source, order = _before_transposes(value)
        sources.append(source)
        operands.append(Tensor.dense(x.buffer, x.dtype, x.shape, order))
    places = request.places(len(values))
    if "v" in places and _is_first_columns(values[v := places["v"]], values[k := places["k"]]):
        sources[v] = sources[k]  # latent attention reads its values from the keys
        operands[v] = replace(operands[v], strides=operands[k].strides, starts_with="k")
    results = request.results(operands)

    text = launching.describe(request, operands, results)
    size = max(launching.load(text, device).executable.workspace_bytes for device in devices)
    stored = [x.permuted(x.meaningful_order) for x in results]
    types = [ShapedArray(x.shape, x.dtype.numpy) for x in stored] + [ShapedArray((size,), np.uint8)]
    pairs = zip(sources, context.avals_in, strict=True)
    given = [ShapedArray(tuple(source.type.shape), x.dtype) for source, x in pairs]
    call = jax.ffi.ffi_lowering(ffi.TARGET)
    made = call(context.replace(avals_in=given, avals_out=types), *sources, call=text)
    return [_transposed(x, y.meaningful_order) for x, y in zip(made, results, strict=False)]


def _before_transposes(value: Any) -> tuple[Any, list[int]]:
    """With the order in which that holds the value's axes."""
    if not (operation := _made_by(value, "stablehlo.transpose")):
        return value, list(range(value.type.rank))
    source, order = _before_transposes(operation.operands[0])
    return source, list(map(list(operation.attributes["permutation"]).index, order))


def _transposed(stored: Any, order: list[int]) -> Any:
    axes = [order.index(axis) for axis in range(len(order))]
    return stored if axes == sorted(axes) else stablehlo.transpose(stored, axes)


def _is_first_columns(value: Any, whole: Any) -> bool:
    operation = _made_by(value, "stablehlo.slice")
    return bool(
        operation
        and operation.operands[0] == whole
        and not any(operation.attributes["start_indices"])
        and set(operation.attributes["strides"]) == {1}
    )


def _made_by(value: Any, name: str) -> Any:
    """The operation, if it has this name. A function's argument is owned by a block instead."""
    operation = getattr(value.owner, "operation", None)
    return operation if operation and operation.name == name else None
