"""Puts a model's linear layers on our kernels."""

import sys

from torch import Tensor, nn

from nvrtc_kernels.interop.torch.linear import linear


def replace_linears(model: nn.Module) -> nn.Module:
    """Makes each `nn.Linear`, and each `Conv1D` of Transformers, use `linear`. Returns the model.

    It is changed in place. Parameters, hooks and state dicts stay as they are, and subclasses of
    those two are left alone.
    """
    replacements = {nn.Linear: _Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from nvrtc_kernels.interop.torch.conv1d import Conv1D

        replacements[Conv1D.__base__] = Conv1D
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
    return model


class _Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
