"""`torch.ops.nvrtc_kernels.linear`, whose gradients are more of the same."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.eager import autocast, is_plain_eager
from nvrtc_kernels.interop.torch.narrow_linear import Narrow, narrow_linear
from nvrtc_kernels.interop.torch.shortcuts import Shortcuts
from nvrtc_kernels.ops.gemm import api
from nvrtc_kernels.ops.weights.packed import PackedWeights

# The second are for operands that autocast has already seen.
_shortcuts, _product_shortcuts = Shortcuts(api.dispatcher), Shortcuts(api.dispatcher)
_unsafe_view = torch.ops.aten._unsafe_view.default


def linear(input: Tensor, weight: Tensor | Narrow, bias: Tensor | None = None) -> Tensor:
    """A drop-in for `torch.nn.functional.linear`, with gradients. The bias is fused.

    `weight` may also be `PackedWeights`, or a `Scaled`. Those are frozen.
    """
    if isinstance(weight, (PackedWeights, Scaled)):
        return narrow_linear(input, weight, bias)
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if not is_dynamo_compiling() and (result := _shortcuts.take(tensors)) is not None:
        return result
    if not is_plain_eager(input, weight, bias):
        schema.refuse_unfit("linear", (input, weight, bias))
        return _on_matrices(_traceable, autocast(input), autocast(weight), autocast(bias))
    if is_autocast := _is_any_autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    needs_gradient = is_grad_enabled() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if weight.dim() != 2 or (
        needs_gradient and bias is not None and bias.shape != weight.shape[:1]
    ):
        schema.refuse_unfit("linear", (input, weight, bias))
        return _on_matrices(_Eager.apply, input, weight, bias)
    try:
        if needs_gradient:
            return _Eager.apply(input, weight, bias)
        if is_autocast or input.dtype is torch.float32:
            return _product(input, weight, bias)
        return _shortcuts.call(api.linear_call(input, weight, bias, in_tf32=False), tensors)
    except SpecError:
        _require_shapes(input, weight, bias)  # in this function's words, if that is the cause
        raise


def _on_matrices(operator: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = _require_shapes(input, weight, bias)
    rows, columns = prod(input.shape[:-1]), prod(weight.shape[:-1])
    if bias is not None and (weight.dim() == 1 or bias.shape != (columns,)):
        bias = bias.expand(shape).reshape(rows, columns)
    y = operator(_as_rows(input), weight if weight.dim() == 2 else weight[None], bias)
    # As in PyTorch's, the result does not count as a view. FSDP would lose its hook on one.
    return y if input.dim() == weight.dim() == 2 else _unsafe_view(y, shape)


def _require_shapes(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    """Returns the result's."""
    if input.dim() == 0 or weight.dim() not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise SpecError(
            f"input has shape {tuple(input.shape)} and weight has {tuple(weight.shape)}. Give "
            "(..., in_features), and (out_features, in_features) or (in_features,)."
        )
    shape = (*input.shape[:-1], *weight.shape[:-1])
    if bias is not None:
        schema.require_broadcast("bias", bias, shape)
    return shape


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    in_tf32 = x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return api.dispatcher.call(api.linear_call(x, weight, bias, in_tf32, out), None, None)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In plain eager mode, below autograd."""
    if x.dtype is torch.float32:  # whose precision is a global setting
        return _multiply(x, weight, bias)
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if (result := _product_shortcuts.take(tensors)) is not None:
        return result
    return _product_shortcuts.call(api.linear_call(x, weight, bias, in_tf32=False), tensors)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


def _run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    with torch.no_grad():  # `_backward` answers for the gradients
        _multiply(x, weight, bias, out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    x, weight, bias = inputs
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
    ctx.bias_is_a_row = bias is not None and bias.dim() == 1


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    shape, is_plain = grad.shape, is_plain_eager(grad, x, weight)
    multiply = (_Eager.apply if is_grad_enabled() else _product) if is_plain else _traceable
    grad = _as_rows(grad)
    of_x = of_weight = None
    of_bias = grad if ctx.needs_input_grad[2] else None
    if of_bias is not None and ctx.bias_is_a_row:
        of_bias = multiply(grad.new_ones((1, grad.shape[0])), grad.mT, None)[0]
    if weight is not None:
        of_x = multiply(grad, weight.mT, None).reshape((*shape[:-1], weight.shape[1]))
    if x is not None:
        of_weight = multiply(grad.mT, _as_rows(x).mT, None)
    return of_x, of_weight, of_bias


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """The operator, without the dispatcher. Unless the bias is a matrix, `x` may have any rank."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _save(ctx, (x, weight, bias), None)
        return _product(x, weight, bias)

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """torch.func cannot use a gradient that is registered with an operator."""

    generate_vmap_rule = True
    setup_context, backward = staticmethod(_save), staticmethod(_backward)

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _operator(x, weight, bias)


def _traceable(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (_transformable if _are_functorch_transforms_active() else _operator)(x, weight, bias)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _transformable(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Transformable.apply(x, weight, bias)


def _mapped(info: Any, axes: tuple[int | None, ...], *operands: Any) -> tuple[Tensor, int]:
    """Under vmap, inputs that share a weight become more rows. Anything else takes a call each."""
    (x, weight, bias), size = operands, info.batch_size
    if axes[1] is axes[2] is None and (bias is None or bias.dim() == 1):
        x = x.movedim(axes[0], 0)
        return _operator(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2]), 0
    stacks = [
        [x] * size if axis is None else x.unbind(axis)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return torch.stack(list(map(_operator, *stacks))), 0


_PARAMETERS = {"x": "Tensor", "weight": "Tensor", "bias": "Tensor?"}
_operator = schema.define("linear", _PARAMETERS, "Tensor", _run, _allocate)
torch.library.register_autograd(_operator, _backward, setup_context=_save)
torch.library.register_vmap(_operator, _mapped)
