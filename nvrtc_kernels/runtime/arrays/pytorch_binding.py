"""PyTorch tensors that a launch holds for longer than a call."""

from collections.abc import Container
from typing import Any

import torch
from torch.utils import _python_dispatch

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.runtime.arrays.pytorch_refusals import require_untraced

_in_jit_trace = torch._C._is_tracing
_mark_written = torch._C._increment_version


class BoundTensors:
    """Unlike other arrays, a tensor can move to other memory, and autograd counts its changes."""

    def __init__(self, tensors: dict[str, Any], written: Container[str]) -> None:
        distinct = {id(x): (name, x) for name, x in reversed(tensors.items())}
        self._names = [name for name, _ in distinct.values()]
        self._addresses = [(x.data_ptr, x.data_ptr()) for _, x in distinct.values()]
        self._written = [x for name, x in tensors.items() if name in written]
        # A graph that the caller launches cannot be refused, so the old memory must stay.
        self._storages = [x.untyped_storage() for _, x in distinct.values()]

    def before_run(self) -> None:
        for address_now, address in self._addresses:
            if address_now() != address:
                self.require_unmoved()
        if _python_dispatch._is_in_torch_dispatch_mode or _in_jit_trace():
            require_untraced()
        _mark_written(self._written)

    def require_unmoved(self) -> None:
        for name, (address_now, address) in zip(self._names, self._addresses, strict=True):
            if address_now() != address:
                raise SpecError(
                    f"{name} has moved to other memory since it was bound, as after resize_(), or "
                    "a module's cpu() or to(). Bind it again."
                )
