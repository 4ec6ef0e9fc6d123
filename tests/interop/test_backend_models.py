"""Small models of Transformers give eager mode's results and gradients on the back end."""

import copy

import pytest
import torch

from nvrtc_kernels.interop.torch.backend import backend
from tests.support.compiling import (
    assert_as_near_as_eager,
    logged,
    results_and_gradients,
    without_codegen,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hopper

LENGTH = 576
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
WHISPER = {
    f"{side}_{name}": x
    for side in ("encoder", "decoder")
    for name, x in {"layers": 1, "attention_heads": 2, "ffn_dim": 256}.items()
}
CONFIGS = {
    "llama": SIZES | {"num_key_value_heads": 1, "vocab_size": 100, "use_cache": False},
    "gpt2": {"n_embd": 128, "n_head": 2, "n_layer": 1, "vocab_size": 100},
    "bert": SIZES | {"vocab_size": 100, "max_position_embeddings": LENGTH},
    "vit": SIZES | {"image_size": 192, "patch_size": 8},
    "t5": {"d_model": 128, "d_ff": 256, "num_heads": 2, "num_layers": 1, "vocab_size": 100},
    "whisper": WHISPER | {"d_model": 128, "max_source_positions": LENGTH},
}


def inputs_of(name):
    tokens, kept = (
        torch.randint(100, (2, LENGTH)),
        torch.arange(LENGTH) < torch.tensor([[LENGTH], [400]]),
    )
    return {
        "llama": {"input_ids": tokens},
        "vit": {"pixel_values": torch.randn(2, 3, 192, 192)},
        "t5": {"input_ids": tokens, "attention_mask": kept, "decoder_input_ids": tokens[:, :140]},
        "whisper": {
            "input_features": torch.randn(2, 80, 2 * LENGTH),
            "decoder_input_ids": tokens[:, :140],
        },
    }.get(name, {"input_ids": tokens, "attention_mask": kept.long()})


@pytest.mark.parametrize("name", CONFIGS)
def test_results_and_gradients(device, name):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    model, inputs = (
        transformers.AutoModel.from_config(config).to(device, torch.bfloat16).eval(),
        inputs_of(name),
    )

    def run(module, dtype):
        own = {
            k: x.bfloat16().to(device, dtype) if x.is_floating_point() else x.to(device)
            for k, x in inputs.items()
        }
        leaves = [x for x in module.parameters() if x.requires_grad]
        return results_and_gradients(lambda: module(**own).last_hidden_state, leaves)

    with logged() as log:
        chosen = backend if device == "cuda" else without_codegen
        found = run(torch.compile(model, backend=chosen), torch.bfloat16)
    exact = run(copy.deepcopy(model).double(), torch.float64)
    assert_as_near_as_eager(found, run(model, torch.bfloat16), exact)
    assert sum(each not in ("gemm(acc)", "attention") for each in log.ours) > 3
    assert "attention_backward" in log.ours
    # Llama makes its rotary angles in fp32, and T5's attention has a bias that needs a gradient.
    assert all("float32" in each or name == "t5" for each in log.left)
