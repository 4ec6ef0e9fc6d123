"""Quantised checkpoints of small models, each with a twin that has the same weights in 16 bits."""

import copy
import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from nvrtc_kernels.ops.weights import reference, samples
from tests.support.weight_calls import scheme_of

GPTQ_NAMES = {"data": "qweight", "scale": "scales", "zero": "qzeros", "order": "g_idx"}
MODELOPT_NAMES = {"data": "weight", "scale": "weight_scale", "global_scale": "weight_scale_2"}


def tiny_llama(dtype=torch.bfloat16):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 96}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, attention_bias=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def as_tensor(array):
    raw = torch.from_numpy(array.copy().reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def save_random(model, folder, kind, names, config):
    """Gives the model random weights of this kind, and saves them under these names."""
    rng, scheme, tensors = np.random.default_rng(0), scheme_of(kind), {}
    for name, layer in model.base_model.named_modules(prefix=model.base_model_prefix):
        is_conv = isinstance(layer, transformers.Conv1D)
        if is_conv or isinstance(layer, torch.nn.Linear):
            weight = layer.weight.data.mT if is_conv else layer.weight.data
            fields = samples.random_fields(rng, scheme, weight.shape, 2)
            small = "scale" if fields.global_scale is None else "global_scale"
            sizes = getattr(fields, small)
            fields = fields._replace(**{small: np.asarray(sizes / 128).astype(sizes.dtype)})
            weight.copy_(torch.from_numpy(reference.values_of_fields(fields, scheme.weights)))
            parts = reference.to_checkpoint(scheme.weights, fields)
            tensors |= {f"{name}.{names[part]}": as_tensor(x) for part, x in parts.items()}
    layers = {key.rpartition(".")[0] + ".weight" for key in tensors}
    rest = {key: x.clone() for key, x in model.state_dict().items() if key not in layers}
    save_file(rest | tensors, folder / "model.safetensors", {"format": "pt"})
    stored = model.config.to_dict() | {"architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(stored | {"quantization_config": config}))
    return rest | tensors


def save_compressed(model, folder, preset, **changes):
    """By compressed-tensors, which also makes the twin that this returns."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization import utils

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    scheme.input_activations, model = None, copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        overall = getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.data.copy_(utils.generate_gparam(*layer.weight.aminmax()))
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        found = utils.calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall
        )
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(values.reshape(layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    twin = type(model)(model.config).to(model.dtype).eval()
    twin.load_state_dict({name: model.state_dict()[name] for name in twin.state_dict()})
    return twin
