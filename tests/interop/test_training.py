"""Attention's gradients through PyTorch, against autograd in float64."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as stock_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from tests.interop.test_operators import Calls
from tests.support.torch_mocks import exact_attention, exact_merge, exact_varlen

SCORE = "tanh(s) * gain + position"


@pytest.fixture
def qkv(normal):
    operands = normal(2, 150, 4, 64).transpose(1, 2), normal(2, 2, 150, 64), normal(2, 2, 150, 32)
    return [each.requires_grad_() for each in operands]


@pytest.fixture
def backend(device):
    return "inductor" if device == "cuda" else "aot_eager"


def loss_of(results):
    """Weighs each element differently, and the same way each time."""
    results = results if isinstance(results, tuple) else (results,)
    weights = (torch.arange(x.numel(), device=x.device).sin().view(x.shape) for x in results)
    return sum((x * each).sum() for x, each in zip(results, weights, strict=True))


def gradients(function, *leaves):
    return torch.autograd.grad(loss_of(function(*leaves)), leaves)


def assert_gradients_agree(ours, exact, *leaves):
    wide = [each.detach().double().requires_grad_() for each in leaves]
    for leaf, got, wanted in zip(
        leaves, gradients(ours, *leaves), gradients(exact, *wide), strict=True
    ):
        assert (got.dtype, got.shape) == (leaf.dtype, leaf.shape)
        assert (got - wanted).norm() <= 2**-6 * wanted.norm()


def assert_same(first, second):
    assert all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "softcap": 3.0}, {"window": (20, 5), "dropout": 0.3, "seed": 2**64 - 5}],
    ids=str,
)
def test_attention_and_its_stats(qkv, options):
    ours = partial(nkt.attention, **options, return_stats=True)
    assert_gradients_agree(ours, partial(exact_attention, **options), *qkv)


def test_every_tensor_that_scores_read(qkv, normal):
    shapes = [(4, 150, 150), (4,), (2, 4), (4, 1, 1), (2, 1, 1, 150)]
    bias, sinks, slopes, gain, position = (normal(*x, dtype=torch.float32) for x in shapes)
    leaves = [x.requires_grad_() for x in (bias, sinks, slopes.abs() / 20, gain, position)]

    def run(attend, q, k, v, bias, sinks, slopes, gain, position):
        inputs = {"gain": gain, "position": position}
        return attend(
            q, k, v, bias=bias, sinks=sinks, alibi_slopes=slopes, score=SCORE, inputs=inputs
        )

    ours = partial(nkt.attention, return_stats=True)
    assert_gradients_agree(partial(run, ours), partial(run, exact_attention), *qkv, *leaves)


def test_varlen(normal, device):
    offsets = torch.tensor([3, 20, 20, 190], device=device).int()
    options = {"causal": True, "align": "top_left", "dropout": 0.2, "seed": 7}
    assert_gradients_agree(
        lambda *qkv: nkt.attention_varlen(*qkv, offsets, **options),
        lambda *qkv: exact_varlen(*qkv, offsets, **options)[0],
        *(x.requires_grad_() for x in normal(3, 200, 4, 64)),
    )


@pytest.mark.parametrize("mask", [(150, 150), (2, 1, 1, 150), (1, 4, 150, 150)], ids=str)
def test_the_drop_in(qkv, normal, mask):
    ours, stock = (
        partial(x, enable_gqa=True) for x in (nkt.scaled_dot_product_attention, stock_attention)
    )
    assert_gradients_agree(ours, stock, *qkv, normal(*mask).requires_grad_())


def test_only_the_bias_or_only_the_stats(qkv, normal):
    q, k, v = (each.detach() for each in qkv)
    assert_gradients_agree(
        lambda bias: nkt.attention(q, k, v, bias=bias),
        lambda bias: exact_attention(q, k, v, bias=bias)[0],
        normal(150, 150).requires_grad_(),
    )
    assert_gradients_agree(
        lambda *qk: nkt.attention(*qk, v, return_stats=True)[1],
        lambda *qk: exact_attention(*qk, v)[1],
        *qkv[:2],
    )


def test_the_gradient_of_a_sum_has_strides_of_zero(qkv):
    o = nkt.attention(*qkv, causal=True)
    wanted = torch.autograd.grad(o, qkv, torch.ones_like(o), retain_graph=True)
    assert_same(torch.autograd.grad(o.sum(), qkv), wanted)


def test_merged_parts_have_the_gradients_of_the_whole(qkv):
    def in_parts(q, k, v):
        halves = (slice(60), slice(60, None))
        first, second = (
            nkt.attention(q, k[:, :, x], v[:, :, x], return_stats=True) for x in halves
        )
        return nkt.merge_attention(*first, *second)

    assert_gradients_agree(in_parts, exact_attention, *qkv)


def test_a_varlen_merge(normal):
    (o1, o2), (stats1, stats2) = normal(2, 50, 3, 24), normal(2, 3, 50, dtype=torch.float32)
    parts = [each.requires_grad_() for each in (o1, stats1, o2, stats2)]
    assert_gradients_agree(nkt.merge_attention, exact_merge, *parts)


def test_the_operators_pass_opcheck(qkv, normal):
    inputs = {"gain": 0.5, "position": normal(150, 150).requires_grad_()}
    options = {"score": SCORE, "inputs": inputs, "dropout": 0.1, "return_stats": True}
    with Calls() as seen:
        results = nkt.attention(*qkv, **options, sinks=normal(4).requires_grad_())
        loss_of(nkt.merge_attention(*results, *results)).backward()
    ours = {
        operator: arguments for operator, arguments in seen if operator.namespace == "nvrtc_kernels"
    }
    assert len(ours) == 4
    for operator, arguments in ours.items():
        is_forward = "backward" not in operator.name()

        def leaf(x, is_forward=is_forward):
            return x.detach().requires_grad_(is_forward and x.is_floating_point())

        leaves = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments)
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


def layer(q, k, v, dropout=0.0):
    o = nkt.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, enable_gqa=True)
    return nkt.attention(q, k, o[:, :2], window=(30, 0), return_stats=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(qkv, backend, dynamic):
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)
    assert_same(gradients(compiled, *qkv), gradients(layer, *qkv))


def test_compiled_dropout_has_one_mask_for_both_passes(normal, device, backend):
    """With V = I, the result is P after dropout, and dV is its transpose times dO."""
    (q, k, do), v = normal(3, 1, 1, 64, 64), torch.eye(64, device=device).bfloat16()[None, None]
    attend = torch.compile(partial(nkt.attention, dropout=0.5), fullgraph=True, backend=backend)
    first, second = attend(q, k, v.requires_grad_()), attend(q, k, v)
    assert not torch.equal(first == 0, second == 0)
    (dv,) = torch.autograd.grad(first, v, do)
    torch.testing.assert_close(dv.float(), first.float().mT @ do.float(), atol=2**-6, rtol=2**-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(qkv, reentrant):
    found = []
    for run in (layer, partial(checkpoint, layer, use_reentrant=reentrant)):
        torch.manual_seed(3)
        leaves = [each.detach().requires_grad_() for each in qkv]
        loss_of(run(*leaves, 0.4)).backward()
        found.append([each.grad for each in leaves])
    assert_same(*found)


@pytest.mark.parametrize(
    "attend", [nkt.attention, partial(nkt.scaled_dot_product_attention, enable_gqa=True)]
)
def test_autocast(qkv, device, attend):
    wide = [each.detach().float().requires_grad_() for each in qkv]
    with torch.autocast(device, torch.bfloat16):
        got = gradients(attend, *wide)
    assert_same(got, [each.float() for each in gradients(attend, *qkv)])


def test_a_replayed_graph_draws_a_new_mask(on_gpu, normal):
    (q, k, do), v = normal(3, 1, 1, 64, 64), torch.eye(64, device="cuda").bfloat16()[None, None]
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        o = nkt.attention(q, k, v.requires_grad_(), dropout=0.5)
        (dv,) = torch.autograd.grad(o, v, do)
    for _ in range(2):
        do.normal_()
        graph.replay()
        masks.append(o == 0)
        torch.testing.assert_close(dv.float(), o.float().mT @ do.float(), atol=2**-6, rtol=2**-6)
    assert 0.4 < (masks[0] == masks[1]).float().mean() < 0.6


def test_reduce_overhead(on_gpu, qkv):
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        qkv[0].data.normal_()
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(gradients(compiled, *qkv), gradients(layer, *qkv))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("biased", [False, True], ids=["folded", "entry by entry"])
def test_func_grad_and_vmap(normal, biased):
    q, (k, v), weight = normal(3, 2, 4, 70, 64), normal(2, 2, 4, 70, 64), normal(64, 64) / 8
    options = {"bias": normal(70, 70)} if biased else {}

    def loss(q, k, weight):
        return loss_of(nkt.attention(nkt.linear(q, weight), k, v, causal=True, **options))

    of_one = torch.func.grad(loss, argnums=(0, 1, 2))
    of_each = torch.vmap(of_one, in_dims=(0, None, None))(q, k, weight)
    for i, own in enumerate(q):
        leaves = [each.detach().requires_grad_() for each in (own, k, weight)]
        wanted = torch.autograd.grad(loss(*leaves), leaves)
        assert_same(of_one(own, k, weight), wanted)
        torch.testing.assert_close(
            [each[i] for each in of_each], list(wanted), atol=2**-7, rtol=2**-6
        )
    compiled = torch.compile(of_one, fullgraph=True, backend="aot_eager")
    assert_same(compiled(own, k, weight), wanted)
    total = torch.func.grad(lambda q: torch.vmap(loss, (0, None, None))(q, k, weight).sum())
    torch.testing.assert_close(total(q), of_each[0], atol=2**-7, rtol=2**-6)


@pytest.mark.parametrize(("randomness", "same"), [("same", True), ("different", False)])
def test_vmap_chooses_the_masks(normal, randomness, same):
    q = normal(1, 2, 40, 64)
    attend = torch.vmap(lambda q: nkt.attention(q, q, q, dropout=0.5), randomness=randomness)
    assert torch.equal(*attend(torch.stack([q, q]))) == same


def test_lengths_that_change_before_the_backward_pass_are_noticed(qkv, device):
    lengths = torch.tensor([150, 20], device=device)
    o = nkt.attention(*qkv, seq_len_kv=lengths)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_a_second_derivative_is_refused(qkv):
    q, k, v = qkv
    (first,) = torch.autograd.grad(loss_of(nkt.attention(q, k, v)), q, create_graph=True)
    with pytest.raises(nk.UnsupportedError, match="attention has no second derivative"):
        first.sum().backward()
    slope = torch.func.grad(lambda q: loss_of(nkt.attention(q, k.detach(), v.detach())))
    with pytest.raises(nk.UnsupportedError, match="attention has no second derivative"):
        torch.func.grad(lambda q: slope(q).sum())(q.detach())


def test_pages_and_fp8_are_refused_before_they_run(qkv, device):
    q, k, v = qkv
    table = torch.zeros(2, 1, dtype=torch.int32, device=device)
    for options in ({"page_table": table}, {"out_dtype": torch.float8_e4m3fn}):
        with pytest.raises(nk.UnsupportedError, match="pages and FP8 have no backward pass"):
            nkt.attention(q, k, v, **options)


def test_flops_are_counted_as_pytorch_counts_its_own(qkv, normal, device):
    def count(function, *leaves):
        with FlopCounterMode(display=False) as counter:
            gradients(function, *leaves)
        return counter.get_total_flops()

    per_score = 2 * (64 + 32) + 2 * (3 * 64 + 2 * 32)
    assert count(nkt.attention, *qkv) == 2 * 4 * 150**2 * per_score
    tokens = [each.detach()[0].transpose(0, 1).requires_grad_() for each in qkv]
    packed = partial(
        nkt.attention_varlen, offsets_q=torch.tensor([0, 50, 150], device=device).int()
    )
    assert count(packed, *tokens) == 4 * (50**2 + 100**2) * per_score
    leaves = normal(40, 64).requires_grad_(), normal(72, 64).requires_grad_()
    assert count(nkt.linear, *leaves) == count(torch.nn.functional.linear, *leaves)
