"""What the back end makes of a graph. Inductor's passes run, but not its code generator."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from nvrtc_kernels.interop.torch.attention_operators import forward
from nvrtc_kernels.interop.torch.backend import suitability
from tests.support.compiling import (
    assert_as_near_as_eager,
    logged,
    results_and_gradients,
    without_codegen,
)
from tests.support.random_graphs import random_program, random_tensors

pytestmark = [pytest.mark.hopper, pytest.mark.filterwarnings("ignore:flex_attention called")]


def compare(
    function, tensors, device, trains=True, dynamic=False, plain=None, dtype=torch.bfloat16
):
    """With eager mode. `plain` is a reference that also takes float64."""

    def run(function, dtype):
        own = {
            k: x.bfloat16().to(device, dtype) if x.is_floating_point() else x.to(device, copy=True)
            for k, x in tensors.items()
        }
        leaves = [x.requires_grad_(trains) for x in own.values() if x.is_floating_point()]
        return results_and_gradients(lambda: function(own), leaves)

    with logged() as log:
        compiled = torch.compile(function, backend=without_codegen, fullgraph=True, dynamic=dynamic)
        found = run(compiled, dtype)
    assert_as_near_as_eager(found, *(run(plain or function, x) for x in (dtype, torch.float64)))
    return log


@pytest.mark.parametrize("seed", range(8 if torch.cuda.is_available() else 60))
def test_a_random_graph_gives_eagers_results_and_gradients(device, seed, monkeypatch):
    """Half of them are in fp32, which shows the smallest slip."""
    dtype = torch.float32 if seed % 2 else torch.bfloat16
    monkeypatch.setattr(suitability, "DTYPES", [dtype])
    program, tensors = random_program(seed, has_kinks=seed % 2), random_tensors(3, 8 + seed % 5)
    assert not compare(program, tensors, device, seed % 3 > 0, seed % 7 < 2, dtype=dtype).left


def mlp(t):
    return t["x"] + F.linear(F.gelu(F.linear(t["x"], t["w0"], t["bias"])), t["w1"])


def gated(t):
    return F.silu(F.linear(t["x"], t["w0"])) * F.linear(t["x"], t["w1"])


def test_a_layer_fuses_its_bias_activation_and_residual(device):
    log = compare(mlp, random_tensors(2, 16), device, trains=False)
    assert log.ours == ["gemm((t0 := x0 + acc) * ndtr(t0))", "gemm(acc + x0)"]


def test_the_activations_derivative_and_the_biass_gradient_fuse_too(device):
    forward, _, backward, *_ = compare(mlp, random_tensors(2, 16), device).ours
    assert forward.count(",") == 1  # it also saves the pre-activation
    assert all(part in backward for part in ("ndtr(x0)", "sum_m("))


@pytest.mark.parametrize("trains", [False, True])
def test_two_products_that_gate_each_other_become_one(device, trains):
    first = compare(gated, random_tensors(2, 16), device, trains).ours[0]
    assert "sigmoid(acc0)" in first
    assert first.count(",") == 2 * trains


def test_a_norm_is_left_to_read_the_narrow_result(device):
    normed = lambda t: F.layer_norm(t["x"] @ t["w0"], (32,))
    assert compare(normed, random_tensors(2, 16), device, trains=False).ours == ["gemm(acc)"]


def test_a_product_that_is_compared_with_a_tensor_is_rounded_first(normal):
    x, w = normal(16, 32), normal(32, 32)
    compiled = torch.compile(lambda y: (x @ w == y).float(), backend=without_codegen)
    with logged():
        assert compiled(torch.compile(lambda: x @ w, backend=without_codegen)()).all()


def test_what_is_left_is_named_with_its_reason(normal):
    x = normal(4, 16, 32)

    def function():
        wide = x.float()
        return wide[0] @ wide[0].T, x @ x.mT, F.scaled_dot_product_attention(x, x, x)

    with logged() as log:
        torch.compile(function, backend=without_codegen)()
    assert "mm, since it is in torch.float32" in log.left
    assert "bmm, since cuBLAS may be faster on a batch of small matrices" in log.left
    assert "scaled_dot_product_attention, since its operands do not have four axes" in log.left


@pytest.mark.parametrize(
    ("queries", "keys", "is_masked", "is_ours"),
    [
        (1, 2000, True, False),
        (1, 2000, False, True),
        (200, 200, False, False),
        (300, 77, False, True),
    ],
)
def test_inference_on_few_tokens_is_left(normal, queries, keys, is_masked, is_ours):
    q, k = normal(1, 2, queries, 64), normal(1, 2, keys, 64)
    mask = normal(queries, keys) > 0 if is_masked else None
    with logged() as log:
        torch.compile(
            lambda: F.scaled_dot_product_attention(q, k, k, mask), backend=without_codegen
        )()
    assert (len(log.ours), len(log.left)) == (is_ours, not is_ours)


@contextmanager
def attention_calls():
    """Their arguments by name, as a pass of the user's sees them. Such a pass still runs."""
    seen = []

    def note(graph):
        nodes = graph.find_nodes(op="call_function", target=forward.operator)
        seen.extend(dict(zip(forward.names, x.args, strict=True)) for x in nodes)

    with torch._inductor.config.patch(post_grad_custom_post_pass=note):
        yield seen


def operands(length=512, heads_kv=2):
    shapes = {
        "q": (2, 2, length, 32),
        "k": (2, heads_kv, length, 32),
        "v": (2, heads_kv, length, 32),
    }
    documents = torch.randint(3, (2, length)).sort().values
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"doc": documents}


def positions(t):
    return torch.arange(t["q"].shape[2], device=t["q"].device)


# Each mask, and what our operator is then given: `causal`, the expression, and whether a tensor.
MASKS = {
    "causal": (lambda t: positions(t) <= positions(t)[:, None], (True, None, False)),
    "nothing": (lambda t: (positions(t) >= 0)[:, None].expand(-1, 512), (False, None, False)),
    "documents": (
        lambda t: (t["doc"][:, None, None] == t["doc"][:, None, :, None]) & MASKS["causal"][0](t),
        (True, "x0[b, j] == x0[b, i]", False),
    ),
    "no formula": (lambda t: MASKS["causal"][0](t).cumsum(0) % 3 != 1, (False, None, True)),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_the_graph_computes_becomes_an_expression(device, name):
    make_mask, wanted = MASKS[name]

    def attend(t):
        return F.scaled_dot_product_attention(t["q"], t["k"], t["v"], make_mask(t), enable_gqa=True)

    with attention_calls() as seen:
        assert compare(attend, operands(heads_kv=1), device).ours == [
            "attention",
            "attention_backward",
        ]
    named = seen[0]
    assert (named["causal"], named["mask_text"], named["mask_tensor"] is not None) == wanted


def test_a_mask_is_not_computed_again_from_a_tensor_that_has_been_updated(device):
    def attend(t):
        mask = (positions(t) < t["length"]).expand(512, -1)
        t["length"].add_(200)
        return F.scaled_dot_product_attention(t["q"], t["k"], t["v"], mask)

    assert (
        "attention_backward"
        in compare(attend, operands() | {"length": torch.tensor([100])}, device).ours
    )


def by_expand(x, axis=2):
    shape = [*x.shape[:axis], 2, *x.shape[axis:]]
    return x.unsqueeze(axis).expand(shape).reshape(len(x), -1, *x.shape[2:])


def then_update_the_source(x):
    own = x * 1
    repeated = by_expand(own)
    own.neg_()
    return repeated


# Each way to make four heads of two, and how many the kernel is then given.
REPEATS = {
    "expand": (by_expand, 2),
    "interleave": (lambda x: x.repeat_interleave(2, dim=1), 2),
    "source updated": (then_update_the_source, 2),
    "result updated": (lambda x: by_expand(x).neg_(), 4),
    "tiled": (lambda x: by_expand(x, axis=1), 4),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads_are_read_once(device, name, dynamic):
    repeat, heads = REPEATS[name]

    def attend(t):
        k, v = repeat(t["k"]), repeat(t["v"])
        return F.scaled_dot_product_attention(t["q"], k, v, is_causal=True)

    with attention_calls() as seen:
        compare(attend, operands() | {"q": torch.randn(2, 4, 512, 32)}, device, dynamic=dynamic)
    _, k, v = seen[0]["operands"][:3]
    assert k.meta["val"].shape[1] == v.meta["val"].shape[1] == heads


def test_decoding_under_a_mask_is_ours_if_that_spares_a_repeat(normal):
    q, k, mask = normal(2, 4, 1, 64), normal(2, 2, 600, 64), normal(1, 600) > 0
    with logged() as log:
        torch.compile(
            lambda: F.scaled_dot_product_attention(q, by_expand(k), by_expand(k), mask),
            backend=without_codegen,
        )()
    assert log.ours == ["attention"]


def test_a_view_of_the_result_finds_the_layout_that_it_was_traced_with(device):
    def attend(t):
        q, k, v = (t[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv")
        o = F.scaled_dot_product_attention(q, k, v[..., :16], is_causal=True)
        return o.view(-1) if o.is_contiguous() else o.transpose(1, 2).view(-1)

    plain = lambda t: attend({name: x.bfloat16() for name, x in t.items()})
    assert "attention" in compare(attend, operands(), device, trains=False, plain=plain).ours


def plain_attention(t, score, visible):
    s = t["q"] @ t["k"].mT / 32**0.5
    place = torch.meshgrid(*(torch.arange(n, device=s.device) for n in s.shape), indexing="ij")
    s = score(s, *place).masked_fill(~visible(*place), -torch.inf)
    return s.softmax(-1) @ t["v"], s.logsumexp(-1).float()


@pytest.mark.parametrize("dynamic", [False, True])
def test_flex_attention_with_a_score_and_a_mask(device, dynamic):
    tensors = operands() | {"table": torch.randn(2, 600)}
    doc = tensors["doc"].to(device)
    visible = lambda b, h, i, j: (doc[b, i] == doc[b, j]) & (i >= j)
    blocks = create_block_mask(visible, 2, None, 512, 512, device=device)
    torch._dynamo.mark_static(tensors["table"])

    def score_of(t):  # with an index that counts from the end
        table = t["table"].view(2, 600)
        return lambda s, b, h, i, j: 5 * (s / 5).tanh() + table[h, j - i]

    def attend(t):
        with torch.no_grad() if device == "cpu" else torch.enable_grad():
            return flex_attention(t["q"], t["k"], t["v"], score_of(t), blocks)

    plain = lambda t: plain_attention(t, score_of(t), visible)[0]
    log = compare(attend, tensors, device, device != "cpu", dynamic, plain)
    assert (log.ours[0], log.left) == ("attention", [])


def test_flex_attention_follows_block_lists_that_its_function_does_not_imply(device):
    lists = [[1] * 4, [[0] * 4, [1] * 4, [2] * 4, [1] * 4], [0, 1, 0, 1], [[3] * 4] * 4]
    lists = [torch.tensor(each, device=device).int()[None, None] for each in lists]
    blocks = BlockMask.from_kv_blocks(*lists, mask_mod=lambda b, h, i, j: i >= j)

    def visible(b, h, i, j):
        is_partial = j // 128 == lists[1][0, 0, i // 128, 0]
        return (is_partial & (i >= j)) | ((j // 128 == 3) & (i // 128 % 2 == 1))

    def attend(t):
        return flex_attention(t["q"], t["k"], t["v"], block_mask=blocks, return_lse=device != "cpu")

    def plain(t):
        results = plain_attention(t, lambda s, *_: s, visible)
        return results if device != "cpu" else results[0]

    assert compare(attend, operands(), device, False, plain=plain).ours == ["attention"]
