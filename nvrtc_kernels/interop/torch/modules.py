"""Puts a model's linear layers on our kernels."""

import sys
from collections import Counter

from torch import Tensor, nn

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.interop.torch import held_weights, quantized_linear
from nvrtc_kernels.interop.torch.linear import linear
from nvrtc_kernels.ops.weights import api
from nvrtc_kernels.ops.weights.calls import default_group, parse_format
from nvrtc_kernels.ops.weights.checkpoint import N_MULTIPLE, require_shape


def replace_linears(
    model: nn.Module, *, weights: str | None = None, group: int | None = None
) -> nn.Module:
    """Makes each `nn.Linear`, and each `Conv1D` of Transformers, use `linear`. Returns the model.

    It is changed in place. Parameters, hooks and state dicts stay as they are, and subclasses of
    those two are left alone.

    `weights` names a format to quantise them to, with `group` as in `quantize_weights`. Each layer
    then becomes a `QuantizedLinear`, unless it is a language model's head, shares its weights, or
    has a shape that the format cannot hold.
    """
    replacements = {nn.Linear: _Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from nvrtc_kernels.interop.torch.conv1d import Conv1D

        replacements[Conv1D.__base__] = Conv1D
    if weights is None and group is not None:
        raise SpecError("group is set, but weights is not. Name their format.")
    if weights is not None:
        _quantize(model, weights, group, {*replacements, *replacements.values()})
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
    return model


def _quantize(model: nn.Module, name: str, group: int | None, types: set[type]) -> None:
    own = parse_format(name)
    if group is not None:
        require_shape(own, N_MULTIPLE, 0, group)
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for layer in model.modules():
        if type(layer) not in types or layer is head or owners[id(layer.weight)] > 1:
            continue
        w = layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().mT
        size = group or default_group(own.group_sizes, w.shape[1])
        if w.shape[0] % N_MULTIPLE == w.shape[1] % size == 0:
            # One at a time, so that a model may be larger than the GPU until it is done.
            w = w if held_weights.runs_on(w.device) else w.cuda()
            quantized_linear.quantize_in_place(layer, api.quantize_weights(w, name, group=size))


class _Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
