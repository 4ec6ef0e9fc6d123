"""`nkt.moe` and its gradients, against a loop over the experts in float64."""

import pytest
import torch
from torch.nn.functional import gelu, silu
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt

T, H, I, E, TOP = 37, 128, 64, 5, 3  # noqa: E741
CLAMPED = (
    "(t := min(acc0 + b0[g, n], 1.3)) * sigmoid(1.702 * t) * (clip(acc1 + b1[g, n], -2.1, 2.1) + 1)"
)


def looped(x, experts, weights, expert, count=E):
    """`expert` takes an expert's number and its tokens."""
    y = torch.zeros_like(x)
    for e in range(count):
        tokens, places = torch.where(experts == e)
        y = y.index_add(0, tokens, weights[tokens, places, None] * expert(e, x[tokens]))
    return y


def pair(experts, x, weights, gate, up, down):
    if x.dtype is not torch.float64:
        return nkt.moe(x, experts, weights, (gate.mT, up.mT), down.mT)
    return looped(x, experts, weights, lambda e, x: silu(x @ gate[e].T) * (x @ up[e].T) @ down[e].T)


def concatenated(experts, x, weights, gate_up, down):
    if x.dtype is not torch.float64:
        return nkt.moe(x, experts, weights, gate_up.mT, down.mT, fused="concatenated")
    return pair(experts, x, weights, *gate_up.chunk(2, 1), down)


def gpt_oss(experts, x, weights, gate_up, down, bias, out_bias):
    if x.dtype is not torch.float64:
        inputs = {"b0": bias[:, ::2], "b1": bias[:, 1::2]}
        options = {"epilogue": CLAMPED, "inputs": inputs, "out_bias": out_bias}
        return nkt.moe(x, experts, weights, gate_up, down, fused="interleaved", **options)

    def expert(e, x):
        z = x @ gate_up[e] + bias[e]
        z = z + (z.half() - z).detach()  # as it is saved, which decides its side of a clamp
        gate, up = z[:, ::2].clamp(max=1.3), z[:, 1::2].clamp(-2.1, 2.1)
        return gate * (1.702 * gate).sigmoid() * (up + 1) @ down[e] + out_bias[e]

    return looped(x, experts, weights, expert)


def ungated(experts, x, weights, up, down, bias, gain):
    if x.dtype is not torch.float64:
        options = {"epilogue": "gelu(s * acc + x) * gain[g]"}
        inputs = {"x": bias, "gain": gain, "s": 0.5}
        return nkt.moe(x, experts, weights, up, down, inputs=inputs, **options)
    return looped(x, experts, weights, lambda e, x: gelu(x @ up[e] / 2 + bias) * gain[e] @ down[e])


SHAPES = {
    pair: [(E, I, H), (E, I, H), (E, H, I)],
    concatenated: [(E, 2 * I, H), (E, H, I)],
    gpt_oss: [(E, H, 2 * I), (E, I, H), (E, 2 * I), (E, H)],
    ungated: [(E, H, I), (E, I, H), (I,), (E,)],
}
LAYERS = pytest.mark.parametrize("layer", SHAPES, ids=lambda layer: layer.__name__)


@pytest.fixture
def operands(normal, device):
    """The experts that were chosen, and the leaves. Some ids name none, and none is the last."""

    def make(layer, dtype=torch.float16, tokens=T):
        experts = torch.randint(-1, E - 1, (tokens, TOP), device=device)
        own = [normal(*shape, dtype=dtype) * (0.1 if shape[2:] else 1) for shape in SHAPES[layer]]
        leaves = [normal(tokens, H, dtype=dtype), torch.rand(tokens, TOP, device=device), *own]
        return experts, [each.requires_grad_() for each in leaves]

    return make


def results(layer, experts, leaves):
    y = layer(experts, *leaves)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 3
    return y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))


def assert_right(ours, layer, experts, leaves, error=2e-3):
    exact = results(layer, experts, [x.detach().double().requires_grad_() for x in leaves])
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).norm() <= error * wanted.norm()


@LAYERS
def test_the_result_and_every_gradient(layer, operands):
    experts, leaves = operands(layer)
    ours = results(layer, experts, leaves)
    assert_right(ours, layer, experts, leaves)
    assert [x.stride() for x in ours[1:]] == [x.stride() for x in leaves]
    assert not ours[2][experts < 0].any()
    assert not any(x[-1].any() for x in ours[3:] if len(x) == E)
    assert all(map(torch.equal, ours, results(layer, experts, leaves)))


@LAYERS
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_it_gives_the_same_bits(layer, dynamic, operands):
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (T, 20):
        given = operands(layer, tokens=tokens)
        assert all(map(torch.equal, results(compiled, *given), results(layer, *given)))


@pytest.mark.parametrize("backend", ["inductor", "nvrtc_kernels"])
def test_under_a_compiler(backend, operands, on_gpu):
    from nvrtc_kernels.interop.torch.backend import backend as ours

    given, backend = operands(gpt_oss), ours if backend == "nvrtc_kernels" else backend
    compiled = torch.compile(gpt_oss, backend=backend, fullgraph=True)
    assert all(map(torch.equal, results(compiled, *given), results(gpt_oss, *given)))


def test_only_x_and_the_preactivations_are_saved(operands):
    (experts, leaves), saved = operands(concatenated), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = concatenated(experts, *leaves)
    given = {each.data_ptr() for each in (experts, *leaves)}
    assert [x.shape for x in saved if x.data_ptr() not in given] == [(2, T * TOP, I)]
    y.mul_(2).sum().backward()
    expected = torch.autograd.grad(concatenated(experts, *leaves), leaves, torch.full_like(y, 2))
    assert all(map(torch.equal, (x.grad for x in leaves), expected))


def test_checkpointing_and_torch_func(operands):
    experts, leaves = operands(pair)
    expected = results(pair, experts, leaves)
    again = results(lambda *x: checkpoint(pair, *x, use_reentrant=False), experts, leaves)
    assert all(map(torch.equal, again, expected))

    x, *rest = (each.detach() for each in leaves)
    gradient = torch.func.grad(lambda x: pair(experts, x, *rest).float().sum())
    each = torch.vmap(gradient)(torch.stack([x, 2 * x]))
    assert torch.equal(each[0], torch.autograd.grad(pair(experts, *leaves).sum(), leaves[0])[0])


def test_autocast_takes_fp32_weights(operands, device):
    experts, leaves = operands(concatenated, torch.float32)
    with torch.autocast(device, torch.float16):
        ours = results(concatenated, experts, leaves)
    assert [x.dtype for x in ours] == [torch.float16] + [torch.float32] * 4
    assert_right(ours, concatenated, experts, leaves)


@pytest.mark.parametrize("format", ["mxfp4", "int4", "fp8"])
def test_narrow_weights_give_x_and_the_routing_their_gradients(format, operands):
    experts, (x, weights, *wide) = operands(pair)
    narrow = [
        nk.quantize(w, block=(128, 128)) if format == "fp8" else nk.quantize_weights(w, format)
        for w in map(torch.detach, wide)
    ]

    def layer(experts, x, weights):
        values = (nk.dequantize(w, "fp32").double() for w in narrow)
        return pair(experts, x, weights, *(values if x.dtype is torch.float64 else narrow))

    assert_right(results(layer, experts, [x, weights]), layer, experts, [x, weights], 3e-3)


def test_the_operators_pass_opcheck(operands):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, keywords=None):
            calls.extend([(operator, arguments)] * ("moe" in operator.name()))
            return operator(*arguments, **keywords or {})

    with Recorder():
        results(gpt_oss, *operands(gpt_oss))
    assert len(calls) == 2
    for operator, arguments in calls:
        is_forward = "backward" not in operator.name()
        fresh = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x: x.detach().clone().requires_grad_(is_forward and x.is_floating_point()),  # noqa: B023
            arguments,
        )
        torch.library.opcheck(operator, fresh)


def test_flops_are_counted(operands):
    given = operands(concatenated)
    with FlopCounterMode(display=False) as counter:
        results(concatenated, *given)
    assert counter.get_total_flops() == 3 * 6 * T * TOP * H * I


def test_what_has_no_gradient_is_refused(operands):
    experts, (x, weights, gate, up, down) = operands(pair)
    (dx,) = torch.autograd.grad(
        pair(experts, x, weights, gate, up, down).sum(), x, create_graph=True
    )
    with pytest.raises(nk.UnsupportedError, match="moe has no second derivative"):
        dx.sum().backward()
    with pytest.raises(nk.UnsupportedError, match="FP8 weights of moe"):
        pair(experts, x, weights, gate, up, down.to(torch.float8_e4m3fn))
    options = {"epilogue": "acc * t[g, n // 2]", "inputs": {"t": gate[:, :, 0]}}
    with pytest.raises(nk.UnsupportedError, match=r"inputs\['t'\] has no gradient as the epilogue"):
        nkt.moe(x, experts, weights, up.mT, down.mT, **options).sum().backward()
