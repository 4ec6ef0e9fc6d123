"""Whole models of Transformers, with random weights, on our attention and linear layers."""

import copy
import time
from collections.abc import Iterator
from functools import partial
from itertools import product, starmap
from typing import Any

import torch
import torch.nn.functional as F
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    LlamaConfig,
    StaticCache,
)

from nvrtc_kernels.interop.torch import QuantizedLinear, replace_linears
from nvrtc_kernels.interop.torch.backend import backend
from nvrtc_kernels.interop.transformers import IMPLEMENTATION
from nvrtc_kernels.ops.quantize.api import dequantize
from nvrtc_kernels.testbed.bench.race import capturing, timed_pairs
from nvrtc_kernels.testbed.bench.results import Row, paired_row

_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
_LLAMA_8B = _LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
_LLAMAS = {"a 1B": _LLAMA_1B, "an 8B": _LLAMA_8B}
_GROUPED = "grouped_sdpa"
_CASE = "a token of {} Llama, batch {}"
_PROMPT, _TOKENS, _ROUNDS = 512, 32, 8
_GRAPH_ROUNDS, _CACHED_KEYS = 60, 640  # each round adds two keys


def eager() -> Iterator[Row]:
    """`generate`, with no graph and no compiler. Each round has lengths that we have not seen.

    Stock runs each once before it is timed, since cuDNN takes milliseconds to plan a new length.
    """
    ours, stock = _models()
    pairs, correct = [], True
    for i in range(1 + _ROUNDS):
        prompt = torch.randint(stock.config.vocab_size, (1, _PROMPT + i * _TOKENS), device="cuda")
        _generate(stock, prompt)
        (our_time, logits), (their_time, expected) = (_generate(x, prompt) for x in (ours, stock))
        pairs.append((our_time, their_time))
        correct &= _agree(logits, expected)
    yield paired_row(_CASE.format("a 1B", 1), pairs[1:], correct=correct)


def graphed() -> Iterator[Row]:
    """A step of decoding with a static cache. Each side is compiled, and in a graph."""
    return starmap(race_graphed, product(_LLAMAS, (1, 32)))


def race_graphed(size: str, batch: int) -> Row:
    torch.compiler.reset()
    ours, stock = _models(_LLAMAS[size])
    return _race_steps(torch.compile(ours), _compiled_peer(stock), size, batch)


def on_our_backend() -> Iterator[Row]:
    """The same, but our side compiles the stock model."""
    _, stock = _models()
    for batch in (1, 32):
        torch.compiler.reset()
        yield _race_steps(
            torch.compile(stock, backend=backend), _compiled_peer(stock), "a 1B", batch
        )


def in_four_bits() -> Iterator[Row]:
    """Likewise, with int4 weights against the same values in bf16."""
    ours, stock = _models(_LLAMA_8B, "int4")
    for layer, twin in zip(ours.modules(), stock.modules(), strict=True):
        if isinstance(layer, QuantizedLinear):
            dequantize(layer.weights, out=twin.weight.detach())
    yield _race_steps(torch.compile(ours), _compiled_peer(stock), "an 8B", 1)


def _race_steps(our_model: Any, stock_model: Any, size: str, batch: int) -> Row:
    prompt = torch.randint(our_model.config.vocab_size, (batch, _PROMPT), device="cuda")
    ours, stock = (_CapturedStep(model, prompt) for model in (our_model, stock_model))
    stream = torch.cuda.current_stream().cuda_stream
    pairs = timed_pairs(stream, ours.graph.replay, stock.graph.replay, _GRAPH_ROUNDS, 1)
    return paired_row(_CASE.format(size, batch), pairs, correct=_agree(ours.logits, stock.logits))


def _models(sizes: dict[str, Any] = _LLAMA_1B, weights: str | None = None) -> tuple[Any, Any]:
    """Ours and stock, with the same weights."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)
    ours = replace_linears(_twin(stock.eval()), weights=weights)
    ours.set_attn_implementation(IMPLEMENTATION)
    return ours, stock


def _twin(model: Any) -> Any:
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _compiled_peer(stock: Any) -> Any:
    """Under a mask, Transformers copies K and V for each query head. A careful user would not."""

    def attend(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **__: Any) -> Any:
        is_causal = mask is None and q.shape[2] > 1
        o = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scaling, enable_gqa=True
        )
        return o.transpose(1, 2), None

    AttentionInterface.register(_GROUPED, attend)
    AttentionMaskInterface.register(_GROUPED, AttentionMaskInterface()["sdpa"])
    (peer := _twin(stock)).set_attn_implementation(_GROUPED)
    return torch.compile(peer)


def _agree(logits: Any, expected: Any) -> bool:
    return bool((logits.float() - expected).norm() < expected.float().norm() / 16)


class _CapturedStep:
    def __init__(self, compiled: Any, prompt: Any) -> None:
        self._cache = StaticCache(compiled.config, max_cache_len=_CACHED_KEYS)
        self._token, self.graph = prompt[:, :1].clone(), torch.cuda.CUDAGraph()
        step = partial(compiled, self._token, past_key_values=self._cache)
        with torch.no_grad():
            compiled._orig_mod(prompt, past_key_values=self._cache, logits_to_keep=1)
            step()
            with capturing(self.graph):
                self.logits = step().logits


def _generate(model: Any, prompt: Any) -> tuple[float, Any]:
    """The seconds for each token, and the first one's logits."""
    options = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    torch.cuda.synchronize()
    started = time.perf_counter()
    logits = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).logits
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / _TOKENS, logits[0]
