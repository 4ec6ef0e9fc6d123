"""`load_quantized`: a model from a checkpoint of low-bit weights, with none of its maker's code.

Transformers reads the files, into stand-ins that have the checkpoint's own tensors. Each then
becomes a `QuantizedLinear`. It would merge experts as if they had 16 bits, so those are read here.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from nvrtc_kernels.core.errors import Error, SpecError, UnsupportedError
from nvrtc_kernels.interop.torch import checkpoints
from nvrtc_kernels.interop.torch.quantized_linear import QuantizedLinear
from nvrtc_kernels.interop.transformers import schemes
from nvrtc_kernels.interop.transformers.experts import is_experts
from nvrtc_kernels.interop.transformers.quantized_experts import maker_of_experts, take

_METHOD = "nvrtc_kernels"
_HUB_OPTIONS = {"cache_dir", "local_files_only", "revision", "subfolder", "token"}
_OF_EXPERTS = re.compile(r"(.*?)\.(?:[0-9]+\.\w+\.\w+|down_proj_\w+)")  # a key, and its module
_NARROW = torch.float16, torch.bfloat16


def load_quantized(
    name_or_folder: str | PathLike[str], *, device: Any = "cuda", dtype: Any = None, **options: Any
) -> Any:
    """Loads a checkpoint of low-bit linear layers or experts, and keeps its weights packed.

    It may be GPTQ, AWQ, compressed-tensors, ModelOpt, gpt-oss's MXFP4 or DeepSeek's FP8.
    `dtype` is that of the activations: the checkpoint's own if that is fp16, and otherwise bf16.
    `options` go to `from_pretrained`.
    """
    if "device_map" in options:
        raise SpecError("device_map is given, but the model goes to one device. Give device.")
    hub = {name: options[name] for name in options.keys() & _HUB_OPTIONS}
    config = transformers.AutoConfig.from_pretrained(name_or_folder, **hub)
    stored = _quantization_config(name_or_folder, config, hub)
    schemes.require_known(stored)
    dtype = dtype or (config.dtype if config.dtype in _NARROW else torch.bfloat16)
    if dtype not in _NARROW:
        raise UnsupportedError(f"dtype is {dtype!r}. Give torch.float16 or torch.bfloat16.")

    config.quantization_config = {"quant_method": _METHOD, "stored": stored}
    architecture = (config.architectures or [""])[0]
    kind = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    model, report = kind.from_pretrained(
        name_or_folder, config=config, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise SpecError(f"The checkpoint lacks {missing[0]}, and {len(missing)} tensors in all.")
    model.config.quantization_config = stored  # so that it is saved as it was found
    return model.to(device)


def _quantization_config(name: Any, config: Any, hub: dict[str, Any]) -> dict[str, Any]:
    stored = getattr(config, "quantization_config", None)
    if stored and "quant_method" in stored:
        return dict(stored)
    # Where older releases of ModelOpt put it.
    path = cached_file(
        name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub
    )
    stored = json.loads(Path(path).read_bytes()).get("quantization") if path else stored
    if not stored:
        raise SpecError(
            f"{name} has no quantization_config. Load it with from_pretrained, and quantise it "
            "with replace_linears."
        )
    return {"quant_method": "modelopt" if "quant_algo" in stored else None, **stored}


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        self.quant_method, self.stored = _METHOD, stored


class _StandIn(nn.Module):  # type: ignore[misc]
    def __init__(self, format: str, stored: checkpoints.Stored, bias: Any) -> None:
        super().__init__()
        self.format = format
        self.register_parameter("bias", bias)
        for name, x in stored.items():
            self.register_buffer(name, x)
        if "weight" not in stored:  # which some models' initialisers reach for
            self.weight = torch.empty(0)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        modules, self._files = dict(model.named_modules()), given["checkpoint_files"]
        layers, experts = _find_quantized(self._files, model)
        for name, stored in layers.items():
            with _loading(name):
                model.set_submodule(name, self._stand_in(modules.get(name), stored))
        self._experts = {}
        for name, (prefix, stored) in experts.items():
            with _loading(name):
                self._experts[name] = prefix, maker_of_experts(modules[name], stored, self._format)
            model.set_submodule(name, nn.Module())
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, re.escape(f"{name}.")}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for name, each in list(model.named_modules()):
            if isinstance(each, _StandIn):
                layer = QuantizedLinear(each.format, each._buffers, each.bias)
                model.set_submodule(name, layer.train(each.training))
        tensors = _read(self._files, "cpu") if self._experts else {}
        for name, (prefix, make) in self._experts.items():
            model.set_submodule(name, make(take(tensors, prefix)).train(model.training))
        self._experts.clear()  # the model keeps this object, and must be able to pickle it

    def _format(self, stored: checkpoints.Stored, shape: tuple[int, ...]) -> str:
        format = schemes.format_of(self.quantization_config.stored, stored, shape[-1])
        if (found := checkpoints.shape_of(format, stored)) != shape:
            raise UnsupportedError(
                f"As {format}, its weights are {found}, but the layer is {shape}."
            )
        return format

    def _stand_in(self, layer: Any, stored: dict[str, Any]) -> _StandIn:
        if type(layer) not in (nn.Linear, Conv1D):
            raise UnsupportedError("It is quantised, but is not one of the model's linear layers.")
        shape = tuple(layer.weight.shape[:: 1 if type(layer) is nn.Linear else -1])
        # AutoGPTQ gives every layer a bias, whether or not the model has one.
        has_bias = stored.pop("bias", None) is not None or layer.bias is not None
        bias = nn.Parameter(layer.weight.new_empty(shape[0])) if has_bias else None
        return _StandIn(self._format(stored, shape), stored, bias)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{name} cannot be loaded. {error}") from None


def _read(files: list[str], device: str) -> dict[str, Any]:
    return {
        key: x for file in files for key, x in load_state_dict(file, map_location=device).items()
    }


def _find_quantized(files: list[str], model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The linear layers and the experts, by their names in the model, from the files' headers.

    Each has its tensors. A module of experts also has the prefix of their keys in the files.
    """
    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    known, tensors = model.state_dict(), _read(files, "meta")
    ignored = list(map(re.compile, model._keys_to_ignore_on_load_unexpected or ()))

    def renamed(layer: str, tensor: str) -> str:
        key = f"{layer}.{tensor}"
        key, _ = rename_source_key(key, renamings, [], model.base_model_prefix, known)
        return str(key.removesuffix(f".{tensor}"))

    experts, modules = {}, dict(model.named_modules())
    for layer in dict.fromkeys(x[1] for x in map(_OF_EXPERTS.fullmatch, tensors) if x):
        if is_experts(modules.get(name := renamed(layer, "down_proj"))):
            stored = take(tensors, f"{layer}.")
            last = [key.rpartition(".")[2] for key in stored]
            if checkpoints.is_quantized(last) or "down_proj_scales" in last:
                experts[name] = f"{layer}.", stored
    by_layer: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, x in tensors.items():
        layer, _, name = key.rpartition(".")
        by_layer[layer][name] = x
    layers = {
        renamed(x, "weight"): own for x, own in by_layer.items() if checkpoints.is_quantized(own)
    }
    # A checkpoint may have more than the model, such as a layer that predicts further tokens.
    layers = {
        x: own for x, own in layers.items() if not any(y.search(f"{x}.weight") for y in ignored)
    }
    if not layers and not experts:
        raise SpecError("The checkpoint has a quantization_config, but no quantised linear layer.")
    return layers, experts
