"""Transformers' continuous batching, and the example of a server."""

import copy
import runpy
import sys

import pytest
import torch

import nvrtc_kernels as nk
from tests.interop.test_transformers import (
    CONFIGS,
    IMPLEMENTATION,
    SMALL,
    make_model,
    on_ours,
    transformers,
)
from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples" / "serving.py"
NEW_TOKENS = 12


def random_prompts():
    return [torch.randint(3, SMALL["vocab_size"], (n,)).tolist() for n in (70, 3, 21, 1, 40, 23)]


@torch.no_grad()
def assert_greedy(stock, prompts, answers):
    """Each token is the best by eager attention in fp32, or ties with it in eager's bf16."""
    exact = copy.deepcopy(stock).float()
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == NEW_TOKENS
        tokens = torch.tensor([prompt + answer], device=stock.device)
        logits, rounded = (x(tokens).logits[0, len(prompt) - 1 : -1] for x in (exact, stock))
        shortfall = logits.amax(1) - logits.gather(1, tokens[0, len(prompt) :, None])[:, 0]
        assert shortfall.max() <= 2 * (rounded - logits).abs().max() < logits.std()


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_continuous_batching_gives_eager_attentions_tokens(kind, graphs, device, monkeypatch):
    if graphs and device != "cuda":
        pytest.skip("PyTorch has no GPU")
    stock, prompts = make_model(kind, device), random_prompts()
    model = on_ours(stock)
    if graphs and kind == "gpt_oss":  # eager experts cannot be captured
        model.set_experts_implementation(IMPLEMENTATION)
    # This is what copies the cache, in Transformers' own attention functions.
    monkeypatch.delattr(transformers.generation.continuous_batching.PagedAttentionCache, "update")
    sizes = {"block_size": 16, "num_blocks": 64, "max_batch_tokens": 32}  # so prompts are cut
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes, use_cuda_graph=graphs),
        progress_bar=False,
    )
    answers = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
    assert_greedy(stock, prompts, [answers[tuple(prompt)] for prompt in prompts])
    assert model.config._attn_implementation == IMPLEMENTATION


def test_the_paged_implementation_refuses_a_plain_call(device):
    model = make_model("llama", device)
    model.set_attn_implementation(f"paged|{IMPLEMENTATION}")
    with pytest.raises(nk.UnsupportedError, match="needs the cache of continuous batching"):
        model(torch.ones(1, 3, dtype=torch.int64, device=device))


@pytest.mark.parametrize("is_invariant", [False, True])
@torch.no_grad()
def test_the_example_server_gives_eager_attentions_tokens(on_gpu, is_invariant):
    example, stock, prompts = runpy.run_path(EXAMPLE), make_model("llama", "cuda"), random_prompts()
    stock.generation_config.eos_token_id = None
    server = example["Server"](copy.deepcopy(stock), 3, 70 + NEW_TOKENS, is_invariant)
    requests = example["serve"](server, prompts, NEW_TOKENS)
    assert_greedy(stock, prompts, [each.tokens[-NEW_TOKENS:] for each in requests])
    assert len(set(server.free_pages)) == 3 * server.width


def test_a_whole_model_is_batch_invariant(on_gpu, tmp_path, monkeypatch, capsys):
    make_model("llama", "cpu").save_pretrained(tmp_path)
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = "{{ messages[0].content * 9 }}"
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path), "--batch-invariant"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "6 of 6 requests have the same logits" in capsys.readouterr().out
