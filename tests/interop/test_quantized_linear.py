import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from tests.interop.test_quantized_checkpoints import assert_same_tensors

COMPILERS = pytest.mark.parametrize(
    "compiler",
    [lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)],
    ids=["eager", "compiled"],
)


@pytest.fixture
def checkpoint(device):
    """Of GPTQ, whose weights are small integers."""

    def make(n=24, k=64):
        words = torch.randint(-(2**31), 2**31, (k // 8 + k // 32, n), device=device).int()
        order = torch.randperm(k, device=device).int() // 32
        scales = torch.ones(k // 32, n, device=device, dtype=torch.float16)
        return {
            "qweight": words[: k // 8],
            "scales": scales,
            "qzeros": words[k // 8 :, : n // 8].clone(),
            "g_idx": order,
        }

    return make


def packed(tensors):
    *others, order = tensors.values()
    return nk.pack_weights("gptq", *others, order=order)


@COMPILERS
@pytest.mark.parametrize("kind", ["packed", "scaled"])
@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 64), (64,), (0, 64)], ids=str)
def test_linear_gives_x_and_the_bias_their_gradients(checkpoint, integers, shape, kind, compiler):
    weights = packed(checkpoint())
    if kind == "scaled":
        weights = nk.Scaled(
            integers(24, 64, dtype=torch.float8_e4m3fn), integers(24, 1, dtype=torch.float32)
        )
    x, bias, wide = (
        integers(*shape).requires_grad_(),
        integers(24).requires_grad_(),
        nk.dequantize(weights, "fp16"),
    )
    y, expected = compiler(nkt.linear)(x, weights, bias), F.linear(x, wide, bias)
    assert torch.equal(y, expected)
    upstream = integers(*y.shape)
    found = (torch.autograd.grad(each.relu_(), (x, bias), upstream) for each in (y, expected))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_repeated_calls_tell_weights_of_one_size_apart(checkpoint, integers):
    x, (*tensors, _) = integers(3, 64), checkpoint().values()
    both = [nk.pack_weights(name, *tensors) for name in ("gptq", "gptq_v2")]
    both.append(nk.pack_weights("gptq", *tensors[:1], tensors[1].bfloat16(), tensors[2]))
    for weights in both * 4:
        assert torch.equal(nkt.linear(x, weights), x @ nk.dequantize(weights, "fp16").T)


@COMPILERS
@pytest.mark.parametrize("shares_order", [True, False])
def test_a_pair_in_a_gemm_gives_a_its_gradient(checkpoint, integers, shares_order, compiler):
    gate, up = checkpoint(), checkpoint()
    up["g_idx"] = (gate if shares_order else up)["g_idx"]
    gate, up, x = packed(gate), packed(up), integers(7, 64).requires_grad_()
    y = compiler(lambda x: nkt.gemm(x, (gate.mT, up.mT), epilogue="acc0 - acc1"))(x)
    difference = nk.dequantize(gate, "fp16") - nk.dequantize(up, "fp16")
    assert torch.equal(y, x @ difference.T)
    assert torch.equal(torch.autograd.grad(y, x, dy := integers(7, 24))[0], dy @ difference)


@COMPILERS
def test_experts_give_a_its_gradient(integers, device, compiler):
    weights, x = nk.quantize_weights(integers(2, 16, 64), "mxfp4"), integers(7, 64).requires_grad_()
    offsets, wide = torch.tensor([3, 7], device=device).int(), nk.dequantize(weights, "fp16")
    y = compiler(lambda x: nkt.grouped_gemm(x, weights.mT, offsets))(x)
    expected, dy = torch.cat([x[:3] @ wide[0].T, x[3:] @ wide[1].T]), integers(7, 16)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(each, x, dy)[0] for each in (y, expected)))


def test_operators_pass_opcheck_and_count_their_flops(checkpoint, integers):
    weights, x = packed(checkpoint()), integers(5, 64).requires_grad_()
    data, flat = nkt.schema.flatten_scaled([weights])
    torch.library.opcheck(torch.ops.nvrtc_kernels.narrow_linear.default, (x, None, data, *flat))
    data, flat = nkt.schema.flatten_scaled([weights.mT])
    torch.library.opcheck(torch.ops.nvrtc_kernels.dequantize.default, (data, *flat, "fp16"))
    with FlopCounterMode(display=False) as counter:
        nkt.linear(x, weights), nkt.gemm(x, weights.mT)
    assert counter.get_total_flops() == 2 * 2 * 5 * 24 * 64


def test_autocast_narrows_x_and_fp32_alone_is_refused(checkpoint, integers, device):
    layer, x = nkt.QuantizedLinear("gptq", checkpoint()), integers(5, 64, dtype=torch.float32)
    with torch.autocast(device, torch.float16):
        assert torch.equal(layer(x), layer(x.half()))
    with pytest.raises(nk.UnsupportedError, match="Give a in fp16 or bf16"):
        layer(x)


@pytest.mark.parametrize("backend", ["inductor", "nvrtc_kernels"])
def test_a_module_compiles_whole(on_gpu, checkpoint, integers, backend):
    from nvrtc_kernels.interop.torch.backend import backend as ours

    model = nn.Sequential(
        *(nkt.QuantizedLinear("gptq", checkpoint(64), integers(64)) for _ in "ab")
    )
    compiled = torch.compile(
        model, backend=ours if backend != "inductor" else backend, fullgraph=True, dynamic=True
    )
    for rows in (3, 40):
        x = integers(rows, 64).requires_grad_()
        y, expected = compiled(x), model(x)
        assert torch.equal(y, expected)
        assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, expected)))


@pytest.mark.parametrize("format", ["gptq", "fp8"])
def test_a_module_keeps_its_checkpoint_through_casts_moves_and_copies(
    checkpoint, integers, device, format
):
    scaled = {
        "weight": integers(24, 64, dtype=torch.float8_e4m3fn),
        "weight_scale": integers(24, 1),
    }
    tensors = (checkpoint() if format == "gptq" else scaled) | {
        "input_scale": integers(dtype=torch.float32)
    }
    layer, x = nkt.QuantizedLinear(format, tensors), integers(5, 64)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer, file)
    assert b"Packing" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (loaded, copy.deepcopy(layer), layer.bfloat16().cpu()):
        assert_same_tensors(each.state_dict(), tensors)
        assert torch.equal(each.to(device)(x), expected)
        assert torch.equal(torch.compile(each, backend="aot_eager", fullgraph=True)(x), expected)


def test_a_module_off_the_gpu_says_so_and_loads_by_assignment(checkpoint, integers):
    tensors = checkpoint()
    layer = nkt.QuantizedLinear("gptq", {name: x.to("meta") for name, x in tensors.items()})
    with pytest.raises(nk.SpecError, match="not on a GPU"):
        layer(integers(64))
    layer.load_state_dict(tensors, assign=True)
    assert torch.equal(nkt.dequantize(layer.weights), nk.dequantize(packed(tensors)))


def test_a_state_dict_that_does_not_fit_is_refused(checkpoint):
    layer, other = nkt.QuantizedLinear("gptq", tensors := checkpoint()), checkpoint()
    with pytest.raises(RuntimeError, match=r"scales is torch\.float32"):
        layer.load_state_dict(other | {"scales": other["scales"].float()})
    assert_same_tensors(layer.state_dict(), tensors)
    del other["qzeros"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"qzeros"'):
        layer.load_state_dict(other)


def test_packed_weights_cannot_be_pickled(checkpoint):
    with pytest.raises(nk.UnsupportedError, match=r"Save what unpack\(\) gives"):
        pickle.dumps(packed(checkpoint()))


@pytest.mark.parametrize("name", ["gptq", "awq", "int4", "int8", "mxfp4", "nvfp4"])
def test_quantising_in_place_keeps_hooks_and_skips_what_cannot_be_packed(name, normal, device):
    model = nn.Sequential(nn.Linear(96, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    model[2].weight, calls = model[1].weight, []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    x = normal(4, 96)
    expected = model.bfloat16().cpu()(x.cpu()).to(device)
    nkt.replace_linears(model, weights=name)
    assert [isinstance(each, nkt.QuantizedLinear) for each in model] == [True, False, False, False]
    assert {each.device.type for each in model.state_dict().values()} == {"cpu"}
    assert (model.to(device)(x) - expected).norm() < expected.norm() / 4
    assert len(calls) == 2
