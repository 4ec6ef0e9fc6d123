"""GPT-2's linear layer, whose weights are (in_features, out_features)."""

from torch import Tensor
from transformers import pytorch_utils

from nvrtc_kernels.interop.torch.linear import linear


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.mT, self.bias)
