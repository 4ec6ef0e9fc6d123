"""Models of Transformers under torch.compile: our back end against the fastest of stock PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from nvrtc_kernels.interop.torch.backend import backend
from nvrtc_kernels.runtime.timing import time_in_turn
from nvrtc_kernels.testbed.bench.race import normal, timed_pairs
from nvrtc_kernels.testbed.bench.results import Row, paired_row

# Under torch.compile, "sdpa" always builds a mask, which slows PyTorch's attention but not ours.
# An implementation with no mask function gets none.
_MASKLESS = "sdpa_without_masks"
_ROUNDS, _WARM_UP_ROUNDS = 8, 2

Step = Callable[[], list[Any]]


def _llama() -> tuple[Any, dict[str, Any]]:
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False)
    return transformers.LlamaModel(config), {"inputs_embeds": normal(2, 4096, 4096)}


def _gpt2() -> tuple[Any, dict[str, Any]]:
    config = transformers.GPT2Config(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0, use_cache=False)
    return transformers.GPT2Model(config), {"input_ids": torch.randint(50_257, (16, 1024))}


def _vit() -> tuple[Any, dict[str, Any]]:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    config = transformers.ViTConfig(**sizes, num_attention_heads=16, image_size=384)
    model = transformers.ViTModel(config, add_pooling_layer=False)
    return model, {"pixel_values": normal(64, 3, 384, 384)}


MODELS = {
    "4 layers of Llama-3-8B, 2 x 4096": _llama,
    "GPT-2, 16 x 1024": _gpt2,
    "ViT-L, 64 x 577": _vit,
}


def train() -> Iterator[Row]:
    yield from (_race(case, trains=True) for case in MODELS)


def prefill() -> Iterator[Row]:
    yield from (_race(case, trains=False) for case in MODELS)


def steps_of(case: str, trains: bool) -> Callable[[Any], Step]:
    """From a back end, or None for eager mode, a step. It gives the result and any gradients."""
    transformers.AttentionInterface.register(_MASKLESS, sdpa_attention_forward)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, inputs = MODELS[case]()
    model.bfloat16().train(trains).set_attn_implementation(_MASKLESS)
    upstream: list[Any] = []

    def step(module: Any) -> list[Any]:
        with torch.set_grad_enabled(trains):
            result = module(**inputs).last_hidden_state
        if not trains:
            return [result]
        upstream[:] = upstream or [torch.randn_like(result)]
        found = torch.autograd.grad(result, list(model.parameters()), upstream, allow_unused=True)
        return [result.detach(), *(each for each in found if each is not None)]

    return lambda name: partial(step, model if name is None else torch.compile(model, backend=name))


def _race(case: str, trains: bool) -> Row:
    torch.compiler.reset()
    step = steps_of(case, trains)
    kinds = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
    best = min(kinds, key=lambda kind: _seconds(sdpa_kernel(kind)(step(None))))
    with sdpa_kernel(best):
        ours, peer = step(backend), min(step("inductor"), step(None), key=_seconds)
        correct = _agree(ours(), peer())
        stream = torch.cuda.current_stream().cuda_stream
        return paired_row(
            case, timed_pairs(stream, ours, peer, _ROUNDS, _WARM_UP_ROUNDS), 0, correct
        )


def _seconds(step: Step) -> float:
    return min(time_in_turn(torch.cuda.current_stream().cuda_stream, [step] * 3))


def _agree(ours: list[Any], peer: list[Any]) -> bool:
    """Gradients are judged together, since some are nothing but rounding noise."""

    def size(tensors: Any) -> float:
        return float(torch.stack([x.float().norm() for x in tensors]).norm())

    parts = [slice(1), slice(1, None)] if ours[1:] else [slice(1)]
    return all(size(map(torch.sub, ours[x], peer[x])) < size(peer[x]) / 16 for x in parts)
