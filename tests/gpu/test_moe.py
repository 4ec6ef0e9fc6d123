"""A mixture of experts, and its gradient."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.testbed.check import judge
from nvrtc_kernels.testbed.staging import Staged
from tests.gpu.test_gemm import assert_passes
from tests.support.moe_calls import LAYERS, moe_calls, spec_of
from tests.support.processes import run_script

FAMILIES = pytest.mark.parametrize("family", [None, "portable"])
ON_PORTABLE = ("pair", "gpt-oss", "fp8", "mxfp4")


@FAMILIES
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=5, phases=[Phase.generate])
@given(data=st.data())
def test_any_shapes_and_views(device, kind, backward, family, data):
    if family and kind not in ON_PORTABLE:
        pytest.skip("its kernels are those of another kind")
    config = (nk.MoeBackwardConfig if backward else nk.MoeConfig)(family=family)
    data.draw(moe_calls(kind, backward, keep_layouts=True)).run(device, config)


@pytest.mark.parametrize("kind", ["pair", "mxfp4"])
def test_every_candidate_over_several_waves(device, kind):
    """The reference takes seconds, so all the candidates share it."""
    spec = spec_of(kind, 1500, 352, 1312, 7, 3)
    (sample,) = spec._samples(np.random.default_rng(0))
    staged, references = Staged(sample, device), spec._reference(sample)
    for config in nk.candidates(spec):
        case = judge(staged, staged.bind(nk.Plan(spec, config)), references)
        assert case.passed, f"{config}\n{case}"


@FAMILIES
def test_the_gradients_over_several_waves(family):
    spec = spec_of("concatenated", 3000, 1000, 520, 9, 3, backward=True)
    assert_passes(spec, nk.MoeBackwardConfig(family=family))


class Exact:
    """A layer of small integers, in which expert e multiplies a token by its own signed matrix."""

    def __init__(self, torch, count, hidden=64):
        self.torch, self.hidden = torch, hidden
        self.gains = torch.arange(count, device="cuda") % 7 - 3
        eye = torch.eye(hidden, device="cuda", dtype=torch.float16)
        self.w_in, self.w_out = (eye * self.gains[:, None, None]).mT, eye.expand(count, -1, -1).mT

    def __call__(self, x, experts, weights, **options):
        return nk.moe(x, experts, weights, self.w_in, self.w_out, epilogue="acc", **options)

    def expected(self, x, experts, weights):
        is_chosen = (experts >= 0) & (experts < len(self.gains))
        shares = self.torch.where(is_chosen, weights * self.gains[experts * is_chosen], 0)
        return x * shares.sum(1, keepdim=True).half()

    def tokens(self, count, top):
        torch, options = self.torch, {"device": "cuda"}
        return (
            torch.randint(-3, 4, (count, self.hidden), **options).half(),
            torch.randint(len(self.gains), (count, top), **options),
            torch.randint(-2, 3, (count, top), **options).float(),
        )


@pytest.mark.parametrize(
    ("tokens", "count", "top"),
    [(1, 1024, 8), (129, 1024, 8), (65_536, 1024, 10), (70_000, 1, 1), (3000, 257, 33)],
)
def test_few_and_many_tokens_and_experts(torch, tokens, count, top):
    layer = Exact(torch, count)
    given = layer.tokens(tokens, top)
    assert torch.equal(layer(*given), layer.expected(*given))


@pytest.mark.parametrize("tokens", [5, 5000])
def test_bad_ids_add_nothing_and_nan_stays_with_its_token(torch, tokens):
    layer = Exact(torch, 40)
    x, experts, weights = layer.tokens(tokens, 4)
    experts[0], experts[1, :3] = -1, torch.tensor([40, 2**32 + 1, -(2**63)])
    weights[:2, :3], weights[2, 1], x[3, 7] = torch.nan, torch.nan, torch.nan
    y, expected = layer(x, experts, weights), layer.expected(x, experts, weights)
    assert not y[0].any()
    assert y.isnan().any(1).nonzero().flatten().tolist() == [2, 3]
    assert torch.equal(y[4:], expected[4:])
    assert torch.equal(y[1], expected[1])


def test_one_graph_serves_any_routing(torch):
    """Its first call is captured, and the kernel before it is still writing the ids."""
    layer = Exact(torch, 33, hidden=136)
    (x, source, weights), graph = layer.tokens(700, 3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, source.flip(0), weights)
    for routing in (layer.tokens(700, 3)[1], 17, -1, 32):
        source[:] = routing
        x.copy_(layer.tokens(700, 3)[0])
        graph.replay()
        assert torch.equal(y, layer.expected(x, source.flip(0), weights))


def test_a_bound_launch_and_our_graph_follow_the_halves_of_fused_weights(torch, integers):
    x, experts, weights = Exact(torch, 4).tokens(50, 2)
    w_in, w_out = integers(4, 48, 64), integers(4, 64, 24)
    spec = nk.MoeSpec(dtype="fp16", fused="concatenated", epilogue="min(acc0, 1) - max(acc1, 0)")
    launch = nk.Plan(spec).bind(x, experts, weights, w_in.mT, w_out.mT)
    y, graph = launch(), nk.Graph([launch])
    w_in.copy_(integers(4, 48, 64))
    graph.launch()
    pair = tuple(each.clone().mT for each in w_in.chunk(2, 1))
    assert torch.equal(y, nk.moe(x, experts, weights, pair, w_out.mT, epilogue=spec.epilogue))


def test_two_streams_at_once(torch):
    layer, streams = Exact(torch, 16), (torch.cuda.Stream(), torch.cuda.Stream())
    given = [layer.tokens(2000, 2) for _ in streams]
    torch.cuda.synchronize()
    results = [layer(*given[i % 2], stream=streams[i % 2]) for i in range(40)]
    torch.cuda.synchronize()
    assert all(torch.equal(y, layer.expected(*given[i % 2])) for i, y in enumerate(results))


def test_offsets_past_2_to_the_31(torch):
    layer = Exact(torch, 4, hidden=1024)
    x, experts, weights = layer.tokens(3, 2)
    apart = x.new_empty(3, 2**30)[:, :1024].copy_(x)
    assert torch.equal(layer(apart, experts, weights), layer.expected(x, experts, weights))
    del apart
    given = layer.tokens(2**16, 33)  # whose rows have more elements than that
    assert torch.equal(layer(*given), layer.expected(*given))


def test_a_tokens_bits_do_not_depend_on_the_batch(torch):
    shapes = (4000, 512), (8, 768, 512), (8, 512, 384)
    x, w_in, w_out = (torch.randn(each, device="cuda").bfloat16() / 8 for each in shapes)
    weights, experts = torch.rand(4000, 8, device="cuda").topk(2)
    whole = nk.moe(x, experts, weights, w_in.mT, w_out.mT, fused="concatenated")
    for n in (1, 70):
        part = nk.moe(x[:n], experts[:n], weights[:n], w_in.mT, w_out.mT, fused="concatenated")
        assert torch.equal(part, whole[:n])


@pytest.mark.parametrize("library", ["numpy", "cupy", "jax"])
def test_other_libraries(library, request):
    module = np if library == "numpy" else request.getfixturevalue(library)
    module = getattr(module, "numpy", module) if library == "jax" else module
    x, w = module.ones((3, 16), "float16"), module.ones((2, 16, 16), "float16")
    experts, weights = module.asarray([[0], [-1], [1]], "int32"), module.ones((3, 1), "float32")
    assert nk.moe(x, experts, weights, w, w, epilogue="acc")[:, 0].tolist() == [256, 0, 256]


def test_it_is_tuned_and_a_bundle_serves_it(empty_cache):
    spec = nk.MoeSpec(range(1, 301), 128, 64, 4, 2, dtype="fp16")
    tuning = nk.autotune(spec, nk.candidates(spec)[:2])
    assert not any(trial.fault for trial in tuning.trials)
    nk.precompile([spec], bundle=empty_cache.parent / "moe.zip")
    script = """
        import numpy as np, nvrtc_kernels as nk
        w_in, w_out = np.ones((4, 64, 128), np.float16).mT, np.ones((4, 128, 64), np.float16).mT
        for tokens in (1, 300):
            x, weights = np.full((tokens, 128), 1 / 8, np.float16), np.ones((tokens, 2), np.float32)
            print(nk.moe(x, np.zeros((tokens, 2), int), weights, (w_in, w_in), w_out)[-1, -1])
    """
    settings = {"NO_COMPILE": "1", "BUNDLE": "moe.zip", "CACHE": "other"}
    paths = {name: x if x == "1" else str(empty_cache.parent / x) for name, x in settings.items()}
    output = run_script(script, **{f"NVRTC_KERNELS_{name}": x for name, x in paths.items()})
    assert list(map(float, output.split())) == pytest.approx([32768] * 2, rel=1e-3)
