"""Reads a checkpoint's quantisation config, and refuses a scheme that we have no kernels for."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch.checkpoints import FP8, Stored, part_of

Config = Mapping[str, Any]

_METHODS = "gptq", "awq", "compressed-tensors", "modelopt", "mxfp4", "fp8"
_COMPRESSED_FORMATS = [
    f"{kind}-quantized"
    for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
]


def require_known(config: Config) -> None:
    method = _setting(config, "quant_method", _METHODS)
    if method == "gptq":
        _setting(config, "bits", (4,))
        _setting(config, "pack_dtype", ("int32", None))
        _setting(config, "is_marlin_format", (False, None))
        _setting(config, "adapter", (None,))
        _gptq_format(config)
    elif method == "awq":
        _setting(config, "bits", (4,))
        for name in ("version", "format"):
            _setting(config, name, ("gemm", None))
        _setting(config, "backend", ("autoawq", "auto", None))
    elif method == "modelopt":
        _setting(config, "quant_algo", ("nvfp4", "w4a16_nvfp4", "fp8"))
    elif method == "fp8":
        _setting(config, "weight_block_size", ([128, 128], None))
    elif method == "compressed-tensors":
        _require_known_compression(config)


def format_of(config: Config, stored: Stored, in_features: int) -> str:
    """Of one layer. A checkpoint of compressed-tensors or ModelOpt may mix several."""
    if (method := config["quant_method"].lower()) in ("gptq", "awq"):
        return _gptq_format(config) if method == "gptq" else "awq"
    data, scale = part_of(stored, "data"), part_of(stored, "scale")
    if data is None or scale is None:
        raise UnsupportedError(f"Its tensors are {sorted(stored)}, which are not {method}'s.")
    if data.dtype is torch.uint8:
        return "nvfp4" if scale.dtype is torch.float8_e4m3fn else "mxfp4"
    if data.dtype is torch.int32:
        return "int8" if 4 * data.shape[-1] == in_features else "int4"
    return "int8" if data.dtype is torch.int8 and method != "fp8" else FP8


def _gptq_format(config: Config) -> str:
    named = [
        _setting(config, key, ("gptq", "gptq_v2", None)) for key in ("checkpoint_format", "format")
    ]
    return str(named[0] or named[1] or "gptq")


def _require_known_compression(config: Config) -> None:
    _setting(config, "format", (*_COMPRESSED_FORMATS, "mixed-precision"))
    _setting(config, "quantization_status", ("compressed", None))
    _setting(config.get("sparsity_config") or {}, "format", ("dense", None), "sparsity_config.")
    if config.get("transform_config"):
        raise UnsupportedError("The checkpoint rotates its activations, which has no kernel.")
    for name, group in (config.get("config_groups") or {}).items():
        weights, where = group.get("weights") or {}, f"{name}.weights."
        _setting(group, "format", (*_COMPRESSED_FORMATS, None), f"{name}.")
        _setting(weights, "num_bits", (4, 8, None), where)
        _setting(weights, "block_structure", ([128, 128], None), where)
        if weights.get("num_bits") == 8:
            _setting(weights, "symmetric", (True, None), where)


def _setting(config: Config, name: str, allowed: Collection[Any], where: str = "") -> Any:
    value = config.get(name)
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        known = " or ".join(repr(each) for each in allowed if each is not None) or "none"
        raise UnsupportedError(
            f"The checkpoint's {where}{name} is {value!r}, and there are kernels only for {known}."
        )
    return value
