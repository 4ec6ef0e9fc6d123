"""The backward pass at large sizes, in graphs and on several streams."""

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.plans.dispatch import forget_all_forms
from tests.support.backward_calls import PORTABLE, Spec
from tests.support.processes import run_script


@pytest.fixture
def normal(torch):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def both_passes(do, q, k, v, config=None, wrt="q,k,v", **options):
    o, stats = nk.attention(q, k, v, **options, return_stats=True)
    return nk.attention_backward(do, q, k, v, o, stats, **options, wrt=wrt, config=config)


def assert_near(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs).float().norm() <= 2**-7 * theirs.float().norm()


@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True), (256, True)])
def test_the_same_bits_whatever_else_runs(torch, normal, head_dim, causal):
    """Two launches at once share the SMs, so not all of either's blocks are resident."""
    (do, q), (k, v) = normal(2, 2, 8, 2100, head_dim), normal(2, 2, 4, 2100, head_dim)
    first = both_passes(do, q, k, v, causal=causal)
    assert_near(first, both_passes(do, q, k, v, PORTABLE, causal=causal))
    torch.cuda.synchronize()
    later = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            later.append(both_passes(do, q, k, v, causal=causal))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, first, each)) for each in later)


def test_the_same_bits_in_gradients_that_are_summed(torch, normal):
    options = {"bias": normal(300, 300), "alibi_slopes": normal(8) / 20, "sinks": normal(1)}
    operands, wrt = normal(4, 5, 8, 300, 64), list(options)
    first, *later = (both_passes(*operands, wrt=wrt, **options) for _ in range(5))
    assert all(all(map(torch.equal, first, each)) for each in later)


def test_131072_tokens(torch, normal):
    do, q, k, v = normal(4, 1, 2, 2**17, 128)
    dq, dk, dv = both_passes(do, q, k, v, causal=True)
    # Only the last queries see the last keys.
    leaves = [x.double().requires_grad_() for x in (q[:, :, -256:], k, v)]
    visible = torch.ones(256, 2**17, dtype=torch.bool, device="cuda").tril(2**17 - 256)
    o = torch.nn.functional.scaled_dot_product_attention(*leaves, visible)
    wanted = torch.autograd.grad(o, leaves, do[:, :, -256:].double())
    assert_near(*([x[:, :, -256:] for x in side] for side in ((dq, dk, dv), wanted)))


def test_a_batch_of_70000_and_offsets_past_2_to_the_31(torch, normal):
    rows = torch.empty(70_000, 2**15, device="cuda", dtype=torch.bfloat16)
    do, q, k, v, dq = rows[:, : 5 * 3 * 64].unflatten(1, (5, 1, 3, 64)).unbind(1)
    for each in (do, q, k, v):
        each.copy_(normal(*each.shape))
    options = {"dropout": 0.5, "seed": 4}
    o, stats = nk.attention(q, k, v, **options, return_stats=True)
    dense = nk.attention_backward(do, q, k, v, o, stats, **options, out=(dq, None, None))
    tokens = [each.reshape(-1, 1, 64) for each in (do, q, k, v, o)]
    offsets = torch.arange(0, 210_001, 3, device="cuda").int()
    packed = nk.attention_varlen_backward(*tokens, stats.view(1, -1), offsets, **options)
    assert_near([each.reshape(-1, 1, 64) for each in dense], packed)
    assert_near([each[:9] for each in dense], both_passes(do[:9], q[:9], k[:9], v[:9], **options))


def test_a_graph_follows_its_lengths_and_its_seed(torch, normal):
    (do, q, k, v), stats = normal(4, 2, 4, 300, 128), torch.empty(2, 4, 300, device="cuda")
    lengths, seed = torch.tensor([[300, 9], [1, 2]], device="cuda")
    o, options = torch.empty_like(q), {"seq_len_kv": lengths, "dropout": 0.3, "seed": seed}
    out = list(normal(3, *q.shape))
    forward = nk.Plan(nk.AttentionSpec(128, dropout=True))
    launches = [
        forward.bind(q, k, v, **options, return_stats=True, out=(o, stats)),
        nk.Plan(Spec(128, dropout=True)).bind(do, q, k, v, o, stats, **options, out=out),
    ]
    graph = nk.Graph(launches)
    for new in ([140, 300], [0, 77]):
        for each in (do, q, k, v):
            each.normal_()
        lengths.copy_(torch.tensor(new))
        seed[1] += 1
        graph.launch()
        assert all(map(torch.equal, out, both_passes(do, q, k, v, **options)))


def test_a_first_call_may_be_captured(torch, normal, device, monkeypatch):
    operands, graph = normal(4, 1, 2, 200, 64), torch.cuda.CUDAGraph()
    monkeypatch.setattr(device, "functions", {})
    forget_all_forms()
    with torch.cuda.graph(graph):
        gradients = both_passes(*operands, causal=True)
    operands.normal_()
    graph.replay()
    assert all(map(torch.equal, gradients, both_passes(*operands, causal=True)))


@pytest.mark.parametrize("family", [None, "portable"])
@pytest.mark.parametrize("queries", [256, 3], ids=["dense", "split-KV"])
def test_both_passes_drop_just_what_the_host_does(torch, normal, family, queries):
    """With V = I the result shows the mask, and with dO = I so does dV."""
    from tests.support.torch_mocks import dropout_mask

    eye = torch.eye(256, device="cuda").bfloat16().expand(20, 16, -1, -1)
    q, k, seed = (
        normal(20, 16, queries, 64) / 4,
        normal(20, 8, 256, 64),
        torch.tensor([-3, 2**40]).cuda(),
    )
    options = {"dropout": 0.25, "seed": seed}
    o, stats = nk.attention(
        q, k, eye, **options, return_stats=True, config=nk.AttentionConfig(family=family)
    )
    config = nk.AttentionBackwardConfig(family=family)
    (dv,) = nk.attention_backward(
        eye[:, :, :queries], q, k, eye, o, stats, **options, wrt=["v"], config=config
    )
    wanted = dropout_mask(o[-2:], 0.25, seed, first_b=18)
    assert torch.equal(o[-2:] != 0, wanted)
    assert torch.equal(dv[-2:, :, :, :queries].mT != 0, wanted)


def test_offsets_that_the_kernel_before_is_still_writing(torch, normal):
    (do, q, k, v), offsets = normal(4, 400, 2, 64), torch.zeros(1, 16, device="cuda").int()
    ones = torch.ones(1, 2**16, dtype=torch.int8, device="cuda")
    counts = (
        torch.arange(2**16, device="cuda") < 25 * torch.arange(16, device="cuda")[:, None]
    ).char()
    nk.gemm(ones, counts.T, out=offsets)
    o, stats = nk.attention_varlen(q, k, v, offsets[0], return_stats=True)
    wanted = nk.attention_varlen_backward(do, q, k, v, o, stats, offsets[0])
    for _ in range(5):
        offsets.zero_()
        torch.cuda._sleep(10**6)  # so that both are queued before either starts
        nk.gemm(ones, counts.T, out=offsets)
        assert all(
            map(
                torch.equal, nk.attention_varlen_backward(do, q, k, v, o, stats, offsets[0]), wanted
            )
        )
    assert wanted[0].any()


def test_a_bundle_serves_it_with_no_compiler(tmp_path, torch):
    nk.precompile(
        [nk.AttentionSpec(64, causal=True), Spec(64, causal=True)], jobs=2, bundle=tmp_path / "b"
    )
    script = """
        import torch, nvrtc_kernels.interop.torch as nkt
        for heads, length in ((4, 300), (1, 2), (2, 3000)):
            q, k = (torch.randn(2, n, length, 64).cuda().bfloat16() for n in (4, heads))
            nkt.attention(q.requires_grad_(), k.requires_grad_(), k, causal=True).sum().backward()
        print(bool(q.grad.isfinite().all()))
    """
    settings = {"BUNDLE": tmp_path / "b", "CACHE": tmp_path / "empty", "NO_COMPILE": 1}
    assert (
        run_script(script, **{f"NVRTC_KERNELS_{x}": str(y) for x, y in settings.items()}) == "True"
    )
