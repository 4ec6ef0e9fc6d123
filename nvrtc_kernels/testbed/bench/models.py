"""Whole models of Transformers, with random weights, on our attention and linear layers."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from nvrtc_kernels.interop.torch import replace_linears
from nvrtc_kernels.interop.transformers import IMPLEMENTATION
from nvrtc_kernels.testbed.bench.race import paired_row
from nvrtc_kernels.testbed.bench.results import Row

_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
_PROMPT, _TOKENS, _ROUNDS = 512, 32, 4


def eager() -> Iterator[Row]:
    """`generate`, with no graph and no compiler. Each round has lengths that we have not seen.

    Stock runs each once before it is timed, since cuDNN takes milliseconds to plan a new length.
    """
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(
            LlamaConfig(**_LLAMA_1B), dtype=torch.bfloat16
        ).eval()
    ours = replace_linears(copy.deepcopy(stock))
    ours.set_attn_implementation(IMPLEMENTATION)
    pairs, correct = [], True
    for i in range(1 + _ROUNDS):
        prompt = torch.randint(stock.config.vocab_size, (1, _PROMPT + i * _TOKENS), device="cuda")
        _generate(stock, prompt)
        (our_time, logits), (their_time, expected) = (_generate(x, prompt) for x in (ours, stock))
        pairs.append((our_time, their_time))
        correct &= bool((logits - expected).norm() < expected.norm() / 16)
    yield paired_row("a token of a 1B Llama, batch 1", pairs[1:], correct=correct)


def _generate(model: Any, prompt: Any) -> tuple[float, Any]:
    """The seconds for each token, and the first one's logits."""
    options = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    torch.cuda.synchronize()
    started = time.perf_counter()
    logits = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).logits
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / _TOKENS, logits[0].float()
