import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from nvrtc_kernels.interop.transformers import load_quantized
from tests.support import quantized_models as made
from tests.support.quantized_models import GPTQ_NAMES, MODELOPT_NAMES, tiny_llama

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
SAVED = {
    "gptq": ({"weights": "gptq", "ordered": True}, GPTQ_NAMES, GPTQ | {"desc_act": True}),
    "gptq_v2": ({"weights": "gptq_v2"}, GPTQ_NAMES, GPTQ | {"checkpoint_format": "gptq_v2"}),
    "awq": ({"weights": "awq"}, GPTQ_NAMES, {"quant_method": "awq", "bits": 4, "version": "GEMM"}),
    "modelopt": (
        {"weights": "nvfp4"},
        MODELOPT_NAMES,
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
}


def assert_like_twin(model, twin, device):
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nkt.QuantizedLinear)}
    assert len(layers) >= 4
    for name, layer in layers.items():
        own = twin.get_submodule(name)
        expected = own.weight if isinstance(own, torch.nn.Linear) else own.weight.mT
        got = nkt.dequantize(layer.weights, twin.dtype).cpu()
        torch.testing.assert_close(got, expected.cpu(), rtol=2**-7, atol=0)
    tokens = torch.randint(96, (2, 9), device=device)
    with torch.no_grad():
        got, expected = model(tokens).logits.float(), twin.to(device)(tokens).logits.float()
    assert (got - expected).norm() < expected.norm() / 50


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert (got[name].dtype, got[name].shape) == (x.dtype, x.shape)
        assert torch.equal(*(y.cpu().reshape(-1).view(torch.uint8) for y in (got[name], x)))


def assert_saves_what_it_loaded(model, folder):
    model.save_pretrained(folder / "again")
    files = [load_file(x / "model.safetensors") for x in (folder / "again", folder)]
    assert_same_tensors(*files)
    configs = [json.loads((x / "config.json").read_text()) for x in (folder / "again", folder)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@pytest.mark.parametrize("name", SAVED)
def test_gptq_awq_and_modelopt(name, tmp_path, device):
    made.save_random(twin := tiny_llama(torch.float16), tmp_path, *SAVED[name])
    model = load_quantized(tmp_path, device=device)
    assert_like_twin(model, twin, device)
    assert_saves_what_it_loaded(model, tmp_path)


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_what_compressed_tensors_writes_has_the_values_that_it_reads(preset, tmp_path, device):
    pytest.importorskip("compressed_tensors")
    twin = made.save_compressed(tiny_llama(), tmp_path, preset)
    model = load_quantized(tmp_path, device=device)
    assert_like_twin(model, twin, device)
    assert_saves_what_it_loaded(model, tmp_path)


def test_mxfp4_has_the_values_that_transformers_unpacks(device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 16, 5, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 16, 5), dtype=torch.uint8)
    weights = nk.pack_weights("mxfp4", blocks.to(device), scales.to(device))
    assert torch.equal(
        nk.dequantize(weights.mT).cpu(), convert_moe_packed_tensors(blocks, scales).cpu()
    )


def test_gpt2s_layers_and_a_bias_that_only_the_checkpoint_has(tmp_path, device):
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=96)
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    made.save_random(twin, tmp_path, *SAVED["gptq_v2"])
    assert_like_twin(load_quantized(tmp_path, device=device), twin, device)

    tensors = made.save_random(tiny_llama(), tmp_path, *SAVED["gptq_v2"])
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.ones(384, dtype=torch.float16)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert load_quantized(tmp_path, device=device).model.layers[0].mlp.up_proj.bias.sum() == 384


def test_modelopts_config_may_have_a_file_of_its_own(tmp_path, device):
    made.save_random(twin := tiny_llama(), tmp_path, *SAVED["modelopt"][:2], None)
    with pytest.raises(nk.SpecError, match="has no quantization_config"):
        load_quantized(tmp_path, device=device)
    text = json.dumps({"quantization": {"quant_algo": "NVFP4"}})
    (tmp_path / "hf_quant_config.json").write_text(text, encoding="utf-8-sig")
    assert_like_twin(load_quantized(tmp_path, device=device), twin, device)


def test_no_quantised_layer_is_ever_held_in_16_bits(tmp_path, device):
    made.save_random(tiny_llama(), tmp_path, *SAVED["awq"])
    sizes = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if (
                isinstance(result, torch.Tensor)
                and result.is_floating_point()
                and not result.is_meta
            ):
                sizes.append(result.numel())
            return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode sees only this thread
        patch.setattr("nvrtc_kernels.interop.torch.held_weights.runs_on", lambda _: False)
        with Watch():
            model = load_quantized(tmp_path, device="cpu")
    assert max(sizes) == model.lm_head.weight.numel() < 256 * 256


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo is 'w4a16_awq'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format is 'marlin-24'"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "transform_config": {"a": 1},
            },
            "rotates its activations",
        ),
    ],
)
def test_a_scheme_that_we_lack_is_refused_with_no_weights_there(config, words, tmp_path):
    transformers.LlamaConfig(quantization_config=config).save_pretrained(tmp_path)
    with pytest.raises(nk.UnsupportedError, match=words):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(256)},
            "up_proj cannot.*'pre_quant_scale'",
        ),
        (
            {"model.layers.0.mlp.up_proj.scales": torch.ones(16, 384).half()},
            "up_proj cannot.*group size is 16",
        ),
        (
            {"model.layers.0.mlp.experts.0.scales": torch.ones(2, 8)},
            "not one of the model's linear layers",
        ),
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(change, words, tmp_path):
    tensors = made.save_random(tiny_llama(), tmp_path, *SAVED["awq"]) | change
    kept = {name: x for name, x in tensors.items() if x is not None}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(nk.Error, match=words):
        load_quantized(tmp_path)


def test_a_model_quantised_in_place_keeps_its_head_and_its_state_dict_loads(device):
    model, other = (tiny_llama().to(device) for _ in range(2))
    twin = tiny_llama().to(device)
    twin.load_state_dict(model.state_dict())
    for each in (model, other):
        assert nkt.replace_linears(each, weights="int4") is each
    assert model.lm_head.weight.dtype is torch.bfloat16
    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight, rounded = (
                twin.model.get_submodule(name).weight.data,
                nkt.dequantize(layer.weights),
            )
            assert (rounded - weight).norm() < weight.norm() / 8
            weight.copy_(rounded)
    other.load_state_dict(model.state_dict())
    assert_like_twin(other, twin, device)


def test_lora_trains_over_frozen_weights(device):
    peft = pytest.importorskip("peft")
    model = nkt.replace_linears(tiny_llama().to(device), weights="nvfp4")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer, tokens, losses = (
        torch.optim.Adam(model.parameters(), 1e-2),
        torch.randint(96, (1, 8), device=device),
        [],
    )
    for _ in range(4):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
