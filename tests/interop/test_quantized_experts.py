"""`load_quantized` on checkpoints whose experts have 4 or 8 bits."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nvrtc_kernels as nk
from nvrtc_kernels.interop.transformers import load_quantized
from nvrtc_kernels.ops.weights import reference, samples
from tests.interop.test_quantized_checkpoints import SAVED, assert_saves_what_it_loaded
from tests.support.quantized_models import as_tensor
from tests.support.weight_calls import scheme_of

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 96}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# Every expert is used, since a near tie between two would swamp the error.
SIZES |= {"moe_intermediate_size": 256, "num_local_experts": 3, "num_experts_per_tok": 3}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
SCHEMES = SAVED | {
    "compressed-tensors": (
        {"weights": "int4"},
        {"data": "weight_packed", "scale": "weight_scale"},
        COMPRESSED,
    ),
    "fp8": (None, None, FP8),
}


def random_layer(rng, scheme, shape):
    """Its tensors by name, and its values."""
    kind, names, _ = SCHEMES[scheme]
    if scheme == "fp8":
        data, scale = (
            torch.randn(shape).to(torch.float8_e4m3fn),
            torch.rand(shape[0] // 128, shape[1] // 128) / 8,
        )
        values = data.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return {"weight": data, "weight_scale_inv": scale}, values
    fields = samples.random_fields(rng, scheme_of(kind), shape, 2)
    small = "scale" if fields.global_scale is None else "global_scale"
    sizes = getattr(fields, small)
    fields = fields._replace(**{small: np.asarray(sizes / 32).astype(sizes.dtype)})
    parts = reference.to_checkpoint(kind["weights"], fields)
    values = torch.from_numpy(reference.values_of_fields(fields, kind["weights"]))
    return {names[part]: as_tensor(x) for part, x in parts.items()}, values


def save_twins(folder, architecture, quantize, config):
    """`quantize` takes a tensor's key and value, and gives those of each of the two checkpoints."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **SIZES), dtype=torch.bfloat16
    )
    for name in ("wide", "narrow"):
        model.save_pretrained(folder / name)
    wide, narrow = {}, {}
    for key, x in load_file(folder / "wide/model.safetensors").items():
        own, values = quantize(key, x) if ".experts." in key else ({key: x}, x)
        narrow, wide[key] = narrow | own, values.to(x.dtype).contiguous()
    for name, tensors in (("wide", wide), ("narrow", narrow)):
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    path = folder / "narrow/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder / "narrow", type(model).from_pretrained(
        folder / "wide", experts_implementation="eager"
    )


def by_expert(folder, architecture, scheme):
    rng = np.random.default_rng(0)

    def quantize(key, x):
        tensors, values = random_layer(rng, scheme, x.shape)
        return {key.removesuffix("weight") + name: each for name, each in tensors.items()}, values

    return save_twins(folder, architecture, quantize, SCHEMES[scheme][2])


def gpt_oss(folder):
    """Its twin's weights are unpacked by Transformers."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(key, x):
        if key.endswith("bias"):
            return {key: (bias := torch.randn_like(x))}, bias
        count, k, n = x.shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales).cpu()
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values

    return save_twins(folder, "gpt_oss", quantize, {"quant_method": "mxfp4"})


def assert_like_twin(model, twin, device):
    x = torch.randn(2, 9, 256, device=device).to(model.dtype)
    twin.to(device, torch.float32)
    got, expected = (each.model.layers[0].mlp(x.to(each.dtype)) for each in (model, twin))
    got, expected = (each[0] if isinstance(each, tuple) else each for each in (got, expected))
    assert (got - expected).norm() < expected.norm() / 50
    assert model(torch.randint(96, (2, 9), device=device)).logits.isfinite().all()


@pytest.mark.parametrize(
    ("architecture", "scheme"), [("mixtral", "gptq"), *(("qwen3_moe", x) for x in SCHEMES)]
)
def test_experts_that_were_quantised_one_by_one(architecture, scheme, tmp_path, device):
    folder, twin = by_expert(tmp_path, architecture, scheme)
    model = load_quantized(folder, device=device)
    assert_like_twin(model, twin, device)
    assert_saves_what_it_loaded(model, folder)


def test_gpt_oss(tmp_path, device):
    folder, twin = gpt_oss(tmp_path)
    model = load_quantized(folder, device=device)
    assert_like_twin(model, twin, device)
    assert_saves_what_it_loaded(model, folder)
    held = sum(x.nbytes for x in model.model.layers[0].mlp.experts.buffers())
    assert held < 0.27 * sum(2 * x.numel() for x in twin.model.layers[0].mlp.experts.parameters())


def test_the_module_compiles_copies_and_loads_a_state_dict(tmp_path, device):
    model, other = (load_quantized(gpt_oss(tmp_path / x)[0], device=device) for x in "ab")
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 5, 256, device=device).bfloat16()
    y = mlp(x)[0]
    assert torch.equal(torch.compile(mlp, backend="aot_eager", fullgraph=True)(x)[0], y)
    assert torch.equal(copy.deepcopy(mlp)(x)[0], y)
    assert not torch.equal(other.model.layers[0].mlp(x)[0], y)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other.model.layers[0].mlp(x)[0], y)


@pytest.mark.parametrize(
    ("dropped", "words"),
    [
        ("experts.1.up_proj.scales", "up projections differ in their scales, or some lack it"),
        (".gate_proj.", r"Its projections are \['down', 'up'\]"),
        ("experts.2.", r"its weights are \(2, 256, 256\), but the layer is \(3, 256, 256\)"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(dropped, words, tmp_path):
    folder, _ = by_expert(tmp_path, "qwen3_moe", "awq")
    path = folder / "model.safetensors"
    kept = {key: x.clone() for key, x in load_file(path).items() if dropped not in key}
    save_file(kept, path, {"format": "pt"})
    with pytest.raises(nk.Error, match=f"mlp.experts cannot be loaded.*{words}"):
        load_quantized(folder, device="cpu")
