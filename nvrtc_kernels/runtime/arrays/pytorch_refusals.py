"""Refuses the PyTorch tensors that are not simply their memory, and says which kind each is."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nvrtc_kernels.core.errors import SpecError, UnsupportedError

_USE_OPERATORS = "Use the operators in nvrtc_kernels.interop.torch."
_SUBCLASS_REMEDIES = {
    "DTensor": "Give its to_local() or full_tensor().",
    "AsyncCollectiveTensor": "Give what its wait() returns.",
    "FakeTensor": _USE_OPERATORS,
    "FunctionalTensor": _USE_OPERATORS,
}


def require_untraced() -> None:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if torch._C._is_tracing() or get_proxy_mode() is not None:
        raise UnsupportedError(
            "PyTorch is tracing this call, as make_fx and torch.jit.trace do, and would not "
            f"record the launch. {_USE_OPERATORS}"
        )


def require_whole_and_dense(name: str, x: Tensor, takes_dtensors: bool = False) -> None:
    """What even an operator cannot take. torch.compile can trace this."""
    if x.is_nested:
        raise UnsupportedError(
            f"{name} is a nested (jagged) tensor. Give its values(), and for attention call "
            "attention_varlen with its offsets()."
        )
    if not takes_dtensors and hasattr(type(x), "device_mesh"):
        raise _of_subclass(name, "DTensor")
    if x.layout != torch.strided:
        raise SpecError(f"{name} has no strided memory: it is {x.layout}. Give a dense tensor.")


def require_plain_tensor(name: str, x: Tensor) -> None:
    require_whole_and_dense(name, x)
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise _of_subclass(name, type(x).__name__)
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        raise UnsupportedError(
            f"{name} is wrapped by a torch.func transform, such as vmap, grad or jvp. Call this "
            "outside it."
        )
    if forward_ad.unpack_dual(x).tangent is not None:
        raise UnsupportedError(
            f"{name} has a forward-mode tangent, which this call would drop. Give its primal."
        )
    if x.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires a gradient, which this call would not give it. "
            "Call it under torch.no_grad(), or detach the tensor."
        )


def require_storage(name: str, x: Tensor) -> None:
    if not x.numel():
        return
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    storage, needed = x.untyped_storage(), (last + 1) * x.itemsize
    if (size := storage.nbytes() if storage.data_ptr() else 0) < needed:
        raise SpecError(
            f"{name} needs {needed:,} bytes of storage, and has {size:,}. It is a meta tensor, or "
            "its storage was freed or resized, as FSDP does. Give one that holds its values."
        )


def _of_subclass(name: str, kind: str) -> UnsupportedError:
    remedy = _SUBCLASS_REMEDIES.get(kind, "Give a plain tensor.")
    return UnsupportedError(f"{name} is a {kind}, whose values are not in its own memory. {remedy}")
