"""`QuantizedLinear`: a module that holds low-bit weights, and saves a checkpoint's own tensors."""

from torch import Tensor, nn

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.interop.torch import checkpoints
from nvrtc_kernels.interop.torch.checkpoints import Stored
from nvrtc_kernels.interop.torch.held_weights import HeldWeights, parse_format
from nvrtc_kernels.interop.torch.narrow_linear import narrow_linear
from nvrtc_kernels.ops.weights.packed import PackedWeights


class QuantizedLinear(HeldWeights, nn.Linear):  # type: ignore[misc]
    """A linear layer with frozen weights of 4 or 8 bits.

    `format` is one of `pack_weights`', or "fp8". `tensors` are the layer's in a checkpoint, under
    their names there, such as "qweight" or "weight_scale". Its state dict has those same tensors.
    On a GPU it holds only their packed form. Casting the module casts only the bias.
    """

    def __init__(self, format: str, tensors: Stored, bias: Tensor | None = None) -> None:
        if len(shape := checkpoints.shape_of(parse_format(format), tensors)) != 2:
            raise SpecError(f"The tensors hold weights of shape {shape}. Give one matrix.")
        super().__init__(format, tensors, bias)
        self.out_features, self.in_features = shape

    def forward(self, input: Tensor) -> Tensor:
        return narrow_linear(input, self.weights, self.bias)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, {super().extra_repr()}"


def quantize_in_place(layer: nn.Module, weights: PackedWeights) -> None:
    """Makes a layer a `QuantizedLinear` on the same device. It keeps its bias and its hooks."""
    device = layer._parameters.pop("weight").device
    layer.__class__ = QuantizedLinear
    layer.format, (layer.out_features, layer.in_features) = weights.format, weights.shape
    layer._hold_packed(weights, {}, checkpoints.usual_names(weights))
    layer.to(device)
