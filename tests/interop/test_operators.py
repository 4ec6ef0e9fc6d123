import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from tests.support import torch_mocks


class Calls(TorchDispatchMode):
    """Notes each operator that is called, with its arguments."""

    def __enter__(self):
        self.seen = []
        super().__enter__()
        return self.seen

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.seen.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def opcheck(call):
    with Calls() as seen:
        result = call()
    ((operator, arguments),) = (each for each in seen if each[0].namespace == "nvrtc_kernels")
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    return result


def blockwise(data):
    scales = 2.0 ** torch.randint(0, 2, (len(data), data.shape[1] // 128), device=data.device)
    return nk.Scaled(data.to(torch.float8_e4m3fn), scales, (1, 128))


def test_gemm_passes_opcheck(integers):
    a, b, c, row = integers(3, 1, 40, 64), integers(2, 72, 64).mT, integers(40, 72), integers(72)
    options = {"alpha": 2, "beta": -1, "epilogue": "acc * größe + row", "out_dtype": torch.float32}
    d = opcheck(lambda: nkt.gemm(a, b, c, inputs={"größe": 0.5, "row": row}, **options))
    assert torch.equal(d, (2 * a.float() @ b.float() - c) / 2 + row)


@pytest.mark.parametrize(
    "options", [{}, {"per": "row"}, {"block": (1, 32), "layout": "128x4"}], ids=str
)
def test_quantize_and_dequantize_are_traced_at_any_size(normal, options):
    def round_trip(x):
        scaled = nkt.quantize(x * 2, **options)
        return nkt.dequantize(scaled, torch.float32), scaled.scale.view(-1).view(torch.uint8)

    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (normal(40, 128), normal(200, 128)):
        assert all(map(torch.equal, compiled(x), round_trip(x)))
        torch.testing.assert_close(compiled(x)[0], 2 * x.float(), atol=1e-3, rtol=2**-4)


def test_linear_passes_opcheck_with_its_gradients(integers):
    arguments = [
        each.requires_grad_() for each in (integers(40, 64), integers(72, 64), integers(72))
    ]
    results = torch.library.opcheck(torch.ops.nvrtc_kernels.linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("return_stats", [False, True])
def test_attention_passes_opcheck(normal, device, return_stats):
    q, k, v = normal(2, 70, 4, 64).transpose(1, 2), normal(2, 2, 70, 64), normal(2, 2, 70, 32)
    options = {"causal": True, "window": (20, None), "return_stats": return_stats}
    options["seq_len_kv"] = torch.tensor([70, 60], device=device)
    results = opcheck(lambda: nkt.attention(q, k, v, **options))
    o, *stats = results if return_stats else [results]
    assert o.transpose(1, 2).is_contiguous()
    wanted = torch.empty_like(o, dtype=torch.float64), torch.empty(2, 4, 70, device=device)
    torch_mocks.attention(q, k, v, **options | {"return_stats": True}, out=wanted)
    torch.testing.assert_close(o.double(), wanted[0], atol=2**-6, rtol=2**-7)
    for each in stats:
        torch.testing.assert_close(each, wanted[1], atol=2e-3, rtol=1e-3)


def test_packed_attention_passes_opcheck(on_gpu, normal):
    (q, k, v), offsets = normal(3, 90, 4, 64), torch.tensor([0, 20, 90], device="cuda").int()
    options = {"mask": "j <= i + ahead", "inputs": {"ahead": 3}, "return_stats": True}
    results = opcheck(lambda: nkt.attention_varlen(q, k, v, offsets, max_len_q=70, **options))
    assert all(map(torch.equal, results, nk.attention_varlen(q, k, v, offsets, **options)))


@pytest.fixture
def block(normal, integers):
    """A function of x that uses every operator, and every kind of argument."""
    w, bias, gate, up = normal(192, 64) / 8, normal(192), normal(64, 64) / 8, normal(64, 64) / 8
    narrow, wide = blockwise(integers(64, 128)), blockwise(integers(64, 128)).mT

    def run(x):
        q, k, v = nkt.linear(x, w, bias).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        o = nkt.scaled_dot_product_attention(q, k, v, is_causal=True)
        o = nkt.attention(o, k, v, window=(8, None), softcap=5.0).transpose(1, 2).flatten(2)
        h = nkt.gemm(o, (gate.T, up.T), epilogue="silu(acc0) * acc1")
        inputs = {"größe": 0.5, "row": bias[:64]}
        return nkt.gemm(h, nkt.gemm(narrow, wide), epilogue="acc * größe + row", inputs=inputs)

    return run


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_holds_them_all(block, normal, device, dynamic):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=backend)
    for length in (40, 72):
        x = normal(2, length, 64)
        with torch._dynamo.config.patch(error_on_recompile=dynamic):
            assert torch.equal(compiled(x), block(x))


def test_reduce_overhead_replays_them_on_new_inputs(on_gpu, block, normal):
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = normal(2, 40, 64)
        assert torch.equal(compiled(x), block(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def by_scaled(x, y):
    return nkt.gemm(
        nk.Scaled(y.to(torch.float8_e4m3fn), x.float().amax()), y.to(torch.float8_e4m3fn)
    )


WITHOUT_GRADIENTS = {
    "scale": by_scaled,
    "quantize": lambda x, y: nkt.dequantize(nkt.quantize(x)),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_a_gradient_that_we_cannot_give_is_refused(normal, name):
    call, x, y = WITHOUT_GRADIENTS[name], normal(32, 32).requires_grad_(), normal(32, 32)
    with pytest.raises(nk.UnsupportedError, match="requires a gradient"):
        call(x, y)
    with pytest.raises(Exception, match="requires a gradient"):
        torch.compile(call, fullgraph=True, backend="aot_eager")(x, y)
    with torch.no_grad():
        assert torch.equal(call(x, y), call(x.detach(), y))


@pytest.mark.parametrize(
    "call",
    [
        nkt.linear,
        nkt.gemm,
        lambda x, y: nkt.scaled_dot_product_attention(x, y, y),
        *WITHOUT_GRADIENTS.values(),
    ],
)
def test_a_tangent_is_refused(normal, call):
    x, y = normal(2, 32, 32)
    with forward_ad.dual_level(), pytest.raises(nk.UnsupportedError, match="forward-mode"):
        call(forward_ad.make_dual(x, y), y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nkt.gemm(x[0, 0, 0, 0], x), "at least one axis"),
        (lambda x: nkt.gemm(x, x[:, :2]), "do not broadcast"),
        (lambda x: nkt.gemm(x, x, epilogue="acc", inputs={"a b": 1}), "the key 'a b'"),
        (lambda x: nkt.attention(x, x, x, casual=True), "Did you mean 'causal'"),
        (lambda x: nkt.attention(x, x, x, window=4), "window is 4"),
    ],
)
def test_bad_arguments(normal, call, message):
    with Calls(), pytest.raises(nk.SpecError, match=message):  # through the dispatcher
        call(normal(2, 3, 16, 16))
    if not torch.cuda.is_available():
        return
    with pytest.raises(nk.SpecError, match=message):
        call(normal(2, 3, 16, 16))


def test_host_tensors_are_refused(monkeypatch):
    monkeypatch.undo()
    with pytest.raises(nk.SpecError, match="is on the host"):
        nkt.linear(torch.ones(8, 8), torch.ones(8, 8))
