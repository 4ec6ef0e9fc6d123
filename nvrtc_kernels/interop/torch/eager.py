"""Tells when a call may skip PyTorch's dispatcher, which costs several times what a launch does."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_torch_function_mode_enabled, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype}
_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_plain_eager(first: Any, *others: Any) -> bool:
    """Whether nothing would see the operator: no compiler, tracer, mode, transform or subclass."""
    return not (
        is_dynamo_compiling()
        or type(first) not in (Tensor, torch.nn.Parameter)
        or first.is_meta
        or not _PLAIN_TYPES.issuperset(map(type, others))
        or _dispatch_modes()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def autocast(tensor: Any) -> Any:
    """As PyTorch casts the operands of its own matrix products."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    if tensor.dtype is (dtype := torch.get_autocast_dtype(device)):
        return tensor
    if tensor.requires_grad and is_plain_eager(tensor) and tensor.is_leaf:
        # Only PyTorch's own operators reach its cache of cast weights. This one is then a view.
        return torch.einsum("...", tensor).to(dtype)
    return tensor.to(dtype)
