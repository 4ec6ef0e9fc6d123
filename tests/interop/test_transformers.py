import copy
import pickle
import runpy
import sys

import pytest
import torch

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from nvrtc_kernels.plans.dispatch import forget_all_forms
from nvrtc_kernels.runtime.device import current_device
from tests.interop.test_operators import Calls
from tests.support.processes import ROOT

transformers = pytest.importorskip("transformers")
masking_utils = pytest.importorskip("transformers.masking_utils")
IMPLEMENTATION = pytest.importorskip("nvrtc_kernels.interop.transformers").IMPLEMENTATION

SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # so that attention is far from uniform
}
CONFIGS = {
    "llama": {},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    # Every expert is used, since a near tie between two would swamp the error of attention.
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LENGTH, PADDING, STEPS = 150, (0, 37, 140), 3


def make_model(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **CONFIGS[kind])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(3, 1)
    return model.to(device, torch.bfloat16).eval()


def on_ours(stock):
    model = nkt.replace_linears(copy.deepcopy(stock))
    model.set_attn_implementation(IMPLEMENTATION)
    assert model.config._attn_implementation == IMPLEMENTATION
    return model


@torch.no_grad()
def logits(model, tokens, is_real, static):
    """Of the real tokens: a prefill, and then a few steps of decoding."""
    size = {"max_cache_len": LENGTH + 10} if static else {}
    cache = (transformers.StaticCache if static else transformers.DynamicCache)(
        config=model.config, **size
    )
    positions, rows, start = (is_real.cumsum(1) - 1).clamp(min=0), [], 0
    for end in range(LENGTH - STEPS, LENGTH + 1):
        state = {"attention_mask": is_real[:, :end], "position_ids": positions[:, start:end]}
        rows.append(model(tokens[:, start:end], past_key_values=cache, **state).logits)
        start = end
    return torch.cat(rows, 1)[is_real].float()


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("padding", [PADDING, (0, 0)], ids=["padded", "whole"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_are_as_near_to_fp32s_as_stock_bf16s(kind, padding, static, device):
    stock = make_model(kind, device)
    tokens = torch.randint(SMALL["vocab_size"], (len(padding), LENGTH), device=device)
    is_real = (torch.arange(LENGTH) >= torch.tensor(padding)[:, None]).to(device)
    ours, theirs, exact = (
        logits(model, tokens, is_real, static)
        for model in (on_ours(stock), stock, copy.deepcopy(stock).float())
    )
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() < exact.std()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_generate_never_sees_the_padding(kind, cache, device):
    model = on_ours(make_model(kind, device))
    is_real = (torch.arange(LENGTH) >= torch.tensor(PADDING)[:, None]).to(device)
    tokens, other = torch.randint(3, SMALL["vocab_size"], (2, *is_real.shape), device=device)
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    first, second = (
        torch.stack(model.generate(each, attention_mask=is_real, pad_token_id=0, **options).logits)
        for each in (tokens, tokens.where(is_real, other))
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("additive", [False, True])
def test_a_position_bias_joins_either_kind_of_mask(normal, additive):
    (q, k, v), position, keep = normal(3, 2, 4, 40, 64), normal(1, 4, 40, 40), normal(2, 1, 40, 40)
    mask = torch.zeros_like(keep).masked_fill(keep < 0, -torch.inf) if additive else keep >= 0
    ours, theirs = (
        transformers.AttentionInterface()[name](None, q, k, v, mask, position_bias=position)[0]
        for name in (IMPLEMENTATION, "sdpa")
    )
    torch.testing.assert_close(ours, theirs, atol=2**-5, rtol=2**-6)


@torch.no_grad()
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_documents_in_one_row_do_not_see_each_other(kind, restarts, device):
    model, cuts = on_ours(make_model(kind, device)), torch.tensor([0, 20, 90], device=device).int()
    tokens, other = torch.randint(SMALL["vocab_size"], (2, 1, 90), device=device)
    other[:, 20:] = tokens[:, 20:]
    packing = {"cu_seq_lens_q": cuts, "cu_seq_lens_k": cuts, "max_length_q": 70, "max_length_k": 70}
    if restarts:
        packing["position_ids"] = torch.cat([torch.arange(20), torch.arange(70)])[None].to(device)
    first, second = (model(x, use_cache=False, **packing).logits for x in (tokens, other))
    assert torch.equal(first[:, 20:], second[:, 20:])
    alone = model(tokens[:, :20]).logits
    torch.testing.assert_close(first[:, :20], alone, atol=2**-3 * alone.std().item(), rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("padding", [PADDING, (0, 0)], ids=["padded", "whole"])
def test_an_fp32_model_runs_in_the_autocast_dtype(padding, device):
    stock = make_model("llama", device).float()
    tokens = torch.randint(SMALL["vocab_size"], (len(padding), LENGTH), device=device)
    is_real = (torch.arange(LENGTH) >= torch.tensor(padding)[:, None]).to(device)
    exact = logits(stock, tokens, is_real, static=False)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (logits(x, tokens, is_real, static=False) for x in (on_ours(stock), stock))
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() < exact.std()


@torch.no_grad()
@pytest.mark.parametrize("padding", [PADDING, (0, 0)], ids=["padded", "whole"])
def test_a_compiled_model_takes_masks_made_inside_it_or_by_generate(padding, device):
    model = on_ours(make_model("llama", device))
    tokens = torch.randint(3, SMALL["vocab_size"], (len(padding), LENGTH), device=device)
    is_real = (torch.arange(LENGTH) >= torch.tensor(padding)[:, None]).to(device)
    options = {"max_new_tokens": 3, "cache_implementation": "static", "disable_compile": True}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def run():
        steps = model.generate(tokens, attention_mask=is_real, pad_token_id=0, **options).logits
        cache = model(tokens[:, :-1], attention_mask=is_real[:, :-1]).past_key_values
        last = model(tokens[:, -1:], attention_mask=is_real, past_key_values=cache).logits
        whole = model(tokens, attention_mask=is_real, use_cache=False).logits[is_real]
        return [whole, last, *steps]

    wanted = run()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(), wanted, atol=2**-3, rtol=0)


def test_a_plain_causal_mask_takes_no_memory_until_the_model_uses_it(device):
    make = transformers.AttentionMaskInterface()
    assert make[IMPLEMENTATION](1, 2**20, 2**20, device=device).shape == (1, 1, 2**20, 2**20)
    ours, eager = (make[name](2, 5, 5, device=device) for name in (IMPLEMENTATION, "eager"))
    for mask in (ours, eager):
        mask[:, :, 1:, 0] = -3
    assert torch.equal(ours + 0, eager)


REAL_KEYS = {
    "whole": [[1] * 9] * 2,
    "left": [[0] * 7 + [1] * 2, [1] * 9],
    "right": [[1] * 2 + [0] * 7, [1] * 9],
    "holes": [[1, 0, 0, 0, 1, 1, 0, 1, 1], [0] * 9],
}
FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "both ways": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "window both ways": masking_utils.sliding_window_bidirectional_mask_function(2),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("padding", REAL_KEYS)
@pytest.mark.parametrize(
    ("queries", "q_offset", "kv_offset"), [(9, 0, 0), (5, 0, 0), (1, 8, 0), (3, 4, 0), (3, 6, 2)]
)
@pytest.mark.parametrize("on_device", [False, True], ids=["dynamic", "static"])
def test_a_usual_mask_reaches_the_kernel_as_options(
    function, padding, queries, q_offset, kv_offset, on_device, normal, device
):
    keys, is_real = 9 - kv_offset, torch.tensor(REAL_KEYS[padding], device=device).bool()
    pattern = {"mask_function": FUNCTIONS[function], "attention_mask": is_real, "device": device}
    pattern |= {"q_offset": torch.tensor(q_offset, device=device) if on_device else q_offset}
    pattern |= {"allow_is_causal_skip": "both" not in function}
    make = transformers.AttentionMaskInterface()
    ours, again, eager = (
        make[name](2, queries, keys, kv_offset=kv_offset, **pattern)
        for name in (IMPLEMENTATION, IMPLEMENTATION, "eager")
    )
    assert torch.equal(again + 0, eager)
    if function != "window both ways" or not (q_offset or on_device):
        assert ours.keep.shape in ((), (2, 1, 1, keys))
    if padding in ("whole", "left"):
        assert ours.keep.dim() == 0 or function == "window both ways"

    q, (k, v) = normal(2, 2, queries, 64), normal(2, 2, 2, keys, 64)
    o, _ = transformers.AttentionInterface()[IMPLEMENTATION](None, q, k, v, ours)
    wanted = ((q.float() @ k.float().mT / 8 + eager).softmax(-1) @ v.float()).transpose(1, 2)
    sees_a_key = (eager == 0).any(-1)[:, 0] | (queries > 1)
    torch.testing.assert_close(o.float()[sees_a_key], wanted[sees_a_key], atol=2**-5, rtol=2**-6)


def test_gpt2s_layers_are_replaced_too(device):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=64)
    stock = transformers.GPT2Model(config).to(device).eval()
    ours, tokens = nkt.replace_linears(copy.deepcopy(stock)), torch.arange(8, device=device)[None]
    with Calls() as seen:
        result = pickle.loads(pickle.dumps(ours))(tokens).last_hidden_state
    assert [operator.name() for operator, _ in seen].count("nvrtc_kernels::linear") == 4
    torch.testing.assert_close(result, stock(tokens).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_a_precompiled_model_compiles_at_no_batch_size_or_length(on_gpu, monkeypatch):
    model = on_ours(make_model("llama", "cuda"))
    tokens = torch.randint(3, SMALL["vocab_size"], (5, 700), device="cuda")
    with torch.no_grad():
        kernels = {kernel.name for kernel in nkt.precompile(model, tokens[:1, :8])}
    monkeypatch.setattr(current_device(), "functions", loaded := {})
    forget_all_forms()
    is_real = torch.arange(700, device="cuda") >= 100 * torch.arange(5, device="cuda")[:, None]
    model.generate(tokens, attention_mask=is_real, max_new_tokens=3, pad_token_id=0)
    assert len(loaded) > 3
    assert {variant.name for variant in loaded} <= kernels


def test_what_would_be_silently_wrong_is_refused(device):
    model, tokens = on_ours(make_model("llama", device)), torch.ones(1, 8, device=device).long()
    for name in ("indices", "sinks"):
        with torch.no_grad(), pytest.raises(nk.UnsupportedError, match=f"is given {name}"):
            model(tokens, **{name: tokens})


def gradients(model, **batch):
    model.train()(**batch, use_cache=False).loss.backward()
    return torch.cat([each.grad.flatten().float() for each in model.parameters()])


@pytest.mark.parametrize("rows", ["whole", "left", "right", "packed", "checkpointed"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_gradients_are_as_near_to_fp32s_as_stock_bf16s(kind, rows, device):
    stock, places = make_model(kind, device), torch.arange(LENGTH, device=device)
    tokens = torch.randint(SMALL["vocab_size"], (len(PADDING), LENGTH), device=device)
    batch = {"input_ids": tokens, "labels": tokens}
    if rows in ("left", "right"):
        is_real = places >= torch.tensor(PADDING, device=device)[:, None]
        is_real = is_real if rows == "left" else is_real.flip(1)
        is_scored = is_real & is_real.roll(1, 1)
        batch |= {"attention_mask": is_real, "labels": tokens.where(is_scored, -100)}
    if rows == "packed":
        batch["position_ids"] = torch.stack(
            [places, places % 64, (places - 7) % 101 * (places >= 7)]
        )
    model, exact = on_ours(stock), copy.deepcopy(stock).float()
    if rows == "checkpointed":
        model.gradient_checkpointing_enable()
    ours, theirs, exact = (gradients(each, **batch) for each in (model, stock, exact))
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm() < exact.norm() / 2


def test_dropout_acts_only_in_training_and_follows_the_generator(device):
    model, tokens = on_ours(make_model("llama", device)), torch.randint(256, (2, 40), device=device)
    plain = model(tokens).logits
    model.model.layers[0].self_attn.attention_dropout = 0.3
    assert torch.equal(model(tokens).logits, plain)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(model.train()(tokens).logits)
    assert [torch.equal(runs[0], each) for each in (runs[1], runs[2], plain)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("flag", ["--model", "--config"])
def test_the_example_matches_stock_pytorch(on_gpu, flag, tmp_path, monkeypatch, capsys):
    make_model("llama", "cpu").save_pretrained(tmp_path)
    path = tmp_path if flag == "--model" else tmp_path / "config.json"
    monkeypatch.setattr(sys, "argv", ["", flag, str(path), "--prompt=150", "--steps=8"])
    runpy.run_path(ROOT / "examples" / "llama.py", run_name="__main__")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == [
        "ours",
        "stock",
    ]


def test_the_fine_tuning_example_follows_stock_pytorch(on_gpu, tmp_path, monkeypatch, capsys):
    make_model("llama", "cpu").save_pretrained(tmp_path)
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("Attention has a gradient. " * 40)
    flags = ["--model", str(tmp_path), "--text", str(text), "--steps=40", "--length=200"]
    monkeypatch.setattr(sys, "argv", ["", *flags, "--linears"])
    runpy.run_path(ROOT / "examples" / "finetune.py", run_name="__main__")
    _, early, late, _ = (line.split()[1:] for line in capsys.readouterr().out.splitlines())
    assert float(late[0]) < float(early[0])
    assert float(late[0]) == pytest.approx(float(late[1]), rel=0.02)
