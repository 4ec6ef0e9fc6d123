"""`torch.ops.nvrtc_kernels.narrow_linear`: a linear layer whose weights are packed or scaled.

The weights are frozen, so its backward pass saves nothing else.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.options import Call
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.operands import shape_of
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.eager import autocast, is_plain_eager
from nvrtc_kernels.interop.torch.gemm_operator import gemm
from nvrtc_kernels.interop.torch.quantize import dequantize
from nvrtc_kernels.interop.torch.shortcuts import Shortcuts
from nvrtc_kernels.ops.gemm import api
from nvrtc_kernels.ops.gemm.options import gemm_call
from nvrtc_kernels.ops.weights.packed import PackedWeights

Narrow = PackedWeights | Scaled

_shortcuts = Shortcuts(api.dispatcher)


def narrow_linear(x: Tensor, weight: Narrow, bias: Tensor | None) -> Tensor:
    if isinstance(weight, PackedWeights) and not is_dynamo_compiling():
        tensors = (x, weight._bytes) if bias is None else (x, weight._bytes, bias)
        kind = weight._packing.text, weight._transposed
        if (result := _shortcuts.take(tensors, kind)) is not None:
            return result
        is_plain = is_plain_eager(*tensors) and not _is_any_autocast_enabled()
        if is_plain and not schema.needs_gradient(tensors):
            return _shortcuts.call(_call(x, weight, bias, None), tensors, kind)
    data, flat = schema.flatten_scaled([weight])
    schema.refuse_unfit("linear", (x, bias, *data, *flat[0]), takes_dtensors=False)
    if schema.needs_gradient([*data, *flat[0]]):
        raise UnsupportedError("Scaled weights have no gradient. Detach their data and scale.")
    _require_shapes(x, weight, bias)
    return operator(autocast(x), autocast(bias), data, *flat)


def _require_shapes(x: Tensor, weight: Narrow, bias: Tensor | None) -> None:
    shape = shape_of(weight)
    if x.dim() == 0 or len(shape) != 2 or x.shape[-1] != shape[1]:
        raise SpecError(
            f"input has shape {tuple(x.shape)} and weight has {shape}. Give (..., in_features) and "
            "(out_features, in_features)."
        )
    if bias is not None and bias.shape != shape[:1]:
        raise SpecError(
            f"bias has shape {tuple(bias.shape)}. With these weights, give {shape[:1]}."
        )


def _call(x: Tensor, weight: Narrow, bias: Tensor | None, out: Tensor | None) -> Call:
    _require_shapes(x, weight, bias)
    options = {} if bias is None else {"epilogue": "acc + bias", "inputs": {"bias": bias}}
    return gemm_call(x, weight.mT, None, out, options)


def _allocate(x: Tensor, bias: Tensor | None, **flat: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape_of(schema.restore_scaled(**flat)[0])[0]))


def _run(out: Tensor, x: Tensor, bias: Tensor | None, **flat: Any) -> None:
    with torch.no_grad():  # `_backward` answers for the gradients
        api.dispatcher.call(_call(x, schema.restore_scaled(**flat)[0], bias, out), None, None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, data, scales, *ctx.description = inputs
    ctx.save_for_backward(*data, *scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    data, *scales = ctx.saved_tensors
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        (weight,) = schema.restore_scaled([data], scales, *ctx.description)
        of_x = gemm(grad, dequantize(weight, grad.dtype))
    if ctx.needs_input_grad[1]:
        rows = grad.reshape(-1, grad.shape[-1])
        of_bias = gemm(rows.new_ones(len(rows)), rows)
    frozen = ([None] * len(x) if type(x) is list else None for x in ctx.needs_input_grad[2:])
    return of_x, of_bias, *frozen


_PARAMETERS = {"x": "Tensor", "bias": "Tensor?", "data": "Tensor[]", **schema.SCALED}
operator = schema.define("narrow_linear", _PARAMETERS, "Tensor", _run, _allocate)
torch.library.register_autograd(operator, _backward, setup_context=_save)
