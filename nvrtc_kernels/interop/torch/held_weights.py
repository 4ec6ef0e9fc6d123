"""A module that holds low-bit weights, and saves a checkpoint's own tensors."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS
from nvrtc_kernels.interop.torch import checkpoints
from nvrtc_kernels.interop.torch.checkpoints import FP8, Stored
from nvrtc_kernels.interop.torch.narrow_linear import Narrow
from nvrtc_kernels.ops.weights.packed import PackedWeights


def runs_on(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def parse_format(format: str) -> str:
    return parse_choice(format, "format", [*WEIGHT_FORMATS, FP8])


class HeldWeights(nn.Module):  # type: ignore[misc]
    """One matrix or a stack of them, with any bias. On a GPU it holds only their packed form."""

    def __init__(self, format: str, tensors: Stored, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.format = parse_format(format)
        is_parameter = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_parameter else nn.Parameter(bias))
        self._hold({name: x.detach() for name, x in tensors.items()})

    @property
    def weights(self) -> Narrow:
        """As `linear` and `dequantize` take them."""
        if (data := self._buffers["weight"]) is None:
            raise SpecError("This layer's weights are not on a GPU. Move the model to one.")
        if self.format != FP8:
            return PackedWeights(data, *self._description)
        dtype, scale_dtype, block = self._description
        return Scaled(data.view(dtype), self._buffers["scale"].view(scale_dtype), block)

    def extra_repr(self) -> str:
        return f"format={self.format}"

    # On a GPU, the buffers are the kernels' operands, and `_kept` has any other tensors. Elsewhere
    # it has them all. The buffers are integers, which no cast of the module touches. Code that
    # casts activations to its weights' dtype, as T5's does, also knows to skip int8.

    def _hold(self, tensors: Stored) -> None:
        names = list(tensors)
        if not runs_on(tensors[names[0]].device):
            self._set(names, tensors, (), None, None)
        elif self.format == FP8:
            scaled = checkpoints.as_scaled(tensors)
            description = scaled.data.dtype, scaled.scale.dtype, scaled.block
            bits = scaled.scale.view(torch.int32 if scaled.scale.element_size() > 1 else torch.int8)
            kept = {name: x for name, x in tensors.items() if name != "weight"}
            self._set(names, kept, description, scaled.data.view(torch.int8), bits)
        else:
            self._hold_packed(*checkpoints.pack(self.format, tensors), names)

    def _hold_packed(self, weights: PackedWeights, kept: Stored, names: list[str]) -> None:
        description = weights._packing, weights._origin
        self._set(names, kept, description, weights._bytes.view(torch.int8), None)

    def _set(self, names: list[str], kept: Stored, description: Any, data: Any, scale: Any) -> None:
        self._names, self._kept, self._description = names, dict(kept), description
        self.register_buffer("weight", data, persistent=False)
        self.register_buffer("scale", scale, persistent=False)

    def _tensors(self) -> dict[str, Tensor]:
        held = dict(self._kept)
        if self.weight is not None:
            weights = self.weights
            if isinstance(weights, PackedWeights):
                held |= checkpoints.unpack(weights, self._names)
            else:
                held["weight"] = weights.data
        return {name: held[name] for name in self._names}

    @property
    def _device(self) -> torch.device:
        return (next(iter(self._kept.values())) if self.weight is None else self.weight).device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, dtype=torch.uint8, device=self._device)).device
        if device != self._device:
            self._hold({name: x.to(device) for name, x in self._tensors().items()})
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x for name, x in self._tensors().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *lists: Any
    ) -> None:
        tensors, errors = self._tensors(), lists[-1]
        faults = len(errors)
        for name, own in tensors.items():
            if (given := state_dict.pop(prefix + name, None)) is None:
                missing.append(prefix + name)
            elif (given.shape, given.dtype) != (own.shape, own.dtype):
                errors.append(
                    f"{prefix}{name} is {given.dtype} of shape {tuple(given.shape)}, but this "
                    f"layer's is {own.dtype} of shape {tuple(own.shape)}."
                )
            else:
                assigns = metadata.get("assign_to_params_buffers")
                tensors[name] = given.detach() if assigns else given.to(own.device, copy=True)
        if len(errors) == faults:
            self._hold(tensors)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *lists)

    def __getstate__(self) -> dict[str, Any]:
        """The packed layout may change between releases, so it is never saved."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_kept": self._tensors(), "_buffers": {}, "_description": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._kept)
