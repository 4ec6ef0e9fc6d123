"""`torch.ops.nvrtc_kernels.linear`, whose gradients are more of the same."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.ops.gemm import api


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A drop-in for `torch.nn.functional.linear`, with gradients. The bias is fused."""
    schema.refuse_unfit("linear", (input, weight, bias))
    input, weight, bias = (schema.autocast(each) for each in (input, weight, bias))
    if input.dim() == 0 or weight.dim() not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise SpecError(
            f"input has shape {tuple(input.shape)} and weight has {tuple(weight.shape)}. Give "
            "(..., in_features), and (out_features, in_features) or (in_features,)."
        )
    shape = (*input.shape[:-1], *weight.shape[:-1])
    rows, columns = prod(input.shape[:-1]), prod(weight.shape[:-1])
    if bias is not None and (weight.dim() == 1 or bias.shape != (columns,)):
        schema.require_broadcast("bias", bias, shape)
        bias = bias.expand(shape).reshape(rows, columns)
    depth = input.shape[-1]
    return _operator(input.reshape(rows, depth), weight.reshape(columns, depth), bias).view(shape)


def replace_linears(model: nn.Module) -> nn.Module:
    """Makes each `nn.Linear` in the model use `linear`, in place, and returns the model.

    Parameters, hooks and state dicts stay as they are. Subclasses of `nn.Linear` are left alone.
    """
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
    return model


class _Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


def _run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    options: dict[str, Any] = {"out": out}
    if bias is not None:
        options |= {"epilogue": "acc + bias", "inputs": {"bias": bias}}
    if x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        options["precision"] = "tf32"
    with torch.no_grad():  # `_backward` answers for the gradients
        api.gemm(x, weight.mT, **options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias = inputs
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
    ctx.bias_is_a_row = bias is not None and bias.dim() == 1


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    of_bias = grad if ctx.needs_input_grad[2] else None
    if of_bias is not None and ctx.bias_is_a_row:
        of_bias = _operator(grad.new_ones((1, grad.shape[0])), grad.mT, None)[0]
    of_x = None if weight is None else _operator(grad, weight.mT, None)
    of_weight = None if x is None else _operator(grad.mT, x.mT, None)
    return of_x, of_weight, of_bias


_PARAMETERS = {"x": "Tensor", "weight": "Tensor", "bias": "Tensor?"}
_operator = schema.define("linear", _PARAMETERS, "Tensor", _run, _allocate)
torch.library.register_autograd(_operator, _backward, setup_context=_save)
