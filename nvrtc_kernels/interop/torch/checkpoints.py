"""What the makers of quantised checkpoints call a layer's tensors, and how those become weights."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.formats import BLOCKS
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.tensor import Tensor as View
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS
from nvrtc_kernels.interop.torch.schema import our_dtype
from nvrtc_kernels.ops.quantize.grid import read_grid
from nvrtc_kernels.ops.weights import api
from nvrtc_kernels.ops.weights.checkpoint import read_checkpoint
from nvrtc_kernels.ops.weights.packed import PackedWeights

Stored = Mapping[str, Tensor]  # a layer's tensors, by their names in a checkpoint

FP8 = "fp8"  # in place of a packed format. Such weights are used as they are stored.

# By argument of `pack_weights`: the names in GPTQ and AWQ, in compressed-tensors, in ModelOpt and
# in DeepSeek's FP8, whose scales multiply in spite of their name.
_NAMES = {
    "data": ("qweight", "weight_packed", "weight"),
    "scale": ("scales", "weight_scale", "weight_scale", "weight_scale_inv"),
    "zero": ("qzeros", "weight_zero_point"),
    "order": ("g_idx", "weight_g_idx"),
    "global_scale": ("", "weight_global_scale", "weight_scale_2"),
}
_PARTS = {name: part for part, names in _NAMES.items() for name in names}
_DIVIDES = "weight_global_scale"
# These change no result, since activations and keys stay 16 bits wide.
_UNUSED = {"weight_shape", "input_scale", "input_global_scale", "input_zero_point", "output_scale"}
_UNUSED |= {"k_scale", "v_scale"}
_INT8_BIAS = 0x80  # that compressed-tensors adds, when it packs four to a word


def is_quantized(names: Collection[str]) -> bool:
    return any(_PARTS.get(name) == "scale" for name in names)


def part_of(stored: Stored, part: str) -> Tensor | None:
    return next((x for name, x in stored.items() if _PARTS.get(name) == part), None)


def shape_of(format: str, stored: Stored) -> tuple[int, ...]:
    """Of the weights. It reads no values, and refuses tensors that do not fit their format."""
    if unknown := sorted(stored.keys() - _PARTS.keys() - _UNUSED):
        raise UnsupportedError(f"It has a tensor named {unknown[0]!r}, whose effect is not known.")
    if len({_PARTS.get(name) for name in stored} & {"data", "scale"}) < 2:
        raise SpecError(f"Its tensors are {sorted(stored)}. Give both the data and the scales.")
    shapes = {name: x.to("meta") for name, x in stored.items()}
    if format == FP8:
        weights = as_scaled(shapes)
        read_grid(_view("weight", weights.data), _view("scale", weights.scale), weights._layout)
        return tuple(weights.data.shape)
    views = {part: _view(part, x) for part, x in _arguments(format, shapes).items()}
    packing, origin = read_checkpoint(WEIGHT_FORMATS[format], views, None, has_number=False)
    return *origin.parts[1].shape[:-2], packing.n, packing.k


def pack(format: str, stored: Stored) -> tuple[PackedWeights, dict[str, Tensor]]:
    """With the tensors that `unpack` could not give back."""
    kept = {name: x for name, x in stored.items() if name in _UNUSED or name == _DIVIDES}
    return api.pack_weights(format, **_arguments(format, stored)), kept


def unpack(weights: PackedWeights, names: Collection[str]) -> dict[str, Tensor]:
    """Those of these tensors that the weights hold."""
    parts = weights.unpack()
    if weights.format == "int8" and "weight_packed" in names:
        parts["data"] = (parts["data"].view(torch.uint8) ^ _INT8_BIAS).view(torch.int32)
    return {name: parts[_PARTS[name]] for name in names if name in _PARTS and name != _DIVIDES}


def usual_names(weights: PackedWeights) -> list[str]:
    """Those that the format's maker gives the tensors of these weights."""
    maker = 0 if WEIGHT_FORMATS[weights.format].needs_zero else 1
    maker = 2 if weights.format in ("nvfp4", "int8") else maker
    return [_NAMES[part.name][maker] for part in weights._origin.parts]


def as_scaled(stored: Stored) -> Scaled:
    """The shape of the scales tells their block."""
    if extra := {_PARTS.get(name) for name in stored} - {"data", "scale", None}:
        raise UnsupportedError(f"Its FP8 weights have a {extra.pop()}, which has no kernel.")
    data, scale = stored["weight"], part_of(stored, "scale")
    assert scale is not None
    scale = scale if scale.dtype.itemsize == 1 else scale.float()
    lead = data.shape[:-2]
    if scale.numel() == lead.numel():
        return Scaled(data, scale.reshape(*lead, 1, 1))
    if scale.shape == (*data.shape[:-1], 1):
        return Scaled(data, scale)
    for block in BLOCKS.values():
        counts = [-(-size // side) for size, side in zip(data.shape[-2:], block, strict=True)]
        if block[1] > 1 and scale.shape == (*lead, *counts):
            return Scaled(data, scale, block)
    raise UnsupportedError(
        f"Its FP8 weights have shape {tuple(data.shape)} and their scales {tuple(scale.shape)}. "
        "There are kernels for a scale per tensor or row, or per 128x128, 1x128 or 1x32 block."
    )


def _arguments(format: str, stored: Stored) -> dict[str, Tensor]:
    found = {_PARTS[name]: x for name, x in stored.items() if name in _PARTS}
    if _DIVIDES in stored:
        found["global_scale"] = 1 / stored[_DIVIDES].float()
    if format == "int8" and found["data"].dtype is torch.int32:
        found["data"] = (found["data"].contiguous().view(torch.uint8) ^ _INT8_BIAS).view(torch.int8)
    return {part: found[part] for part in _NAMES if part in found}


def _view(name: str, x: Tensor) -> View:
    return View(name, our_dtype(x.dtype), tuple(x.shape), x.stride())
