import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import bias

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from tests.interop.test_operators import Calls


@pytest.mark.parametrize(
    "shapes",
    [
        [(40, 64), (72, 64)],
        [(2, 3, 5, 64), (72, 64), (72,)],
        [(2, 3, 5, 64), (64, 64)],
        [(64,), (72, 64), (72,)],
        [(7, 13), (5, 13), ()],
        [(7, 13), (5, 13), (1,)],
        [(7, 13), (5, 13), (7, 1)],
        [(2, 7, 13), (13,)],
        [(13,), (13,)],
        [(0, 64), (72, 64), (72,)],
        [(4, 0), (8, 0), (8,)],
    ],
    ids=str,
)
def test_linear_and_its_gradients_equal_pytorchs(integers, shapes):
    ours = [integers(*shape).requires_grad_() for shape in shapes]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    with Calls() as seen:
        y = nkt.linear(*ours)
        y.backward(grad := integers(*y.shape))
    assert not [operator for operator, _ in seen if "mm" in operator.name()]
    (wanted := F.linear(*theirs)).backward(grad.double())
    for _ in range(4):  # in plain eager mode too, until it takes its shortcuts
        again = nkt.linear(*ours)
        assert torch.equal(again, y)
        assert all(map(torch.equal, torch.autograd.grad(again, ours, grad), [x.grad for x in ours]))
    for x, expected in [
        (y, wanted),
        *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True)),
    ]:
        assert x.dtype is torch.float16
        assert torch.equal(x.double(), expected)


def test_linear_has_second_derivatives(normal):
    arguments = [normal(*x, dtype=torch.float64).requires_grad_() for x in ((3, 4), (2, 4), (2,))]
    assert torch.autograd.gradgradcheck(nkt.linear, arguments)


def test_a_model_trains_under_compile_and_autocast(integers, device):
    stock = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8, bias=False)).to(device)
    stock.load_state_dict({name: integers(*x.shape) for name, x in stock.state_dict().items()})
    ours, x = nkt.replace_linears(copy.deepcopy(stock)), integers(6, 16, dtype=torch.float32)
    with Calls() as seen:
        ours(x)
    assert sum(operator.namespace == "nvrtc_kernels" for operator, _ in seen) == 2
    backend = "inductor" if device == "cuda" else "aot_eager"
    for model in (stock, torch.compile(ours, fullgraph=True, backend=backend)):
        with torch.autocast(device, torch.float16):
            y = model(x)
        assert y.dtype is torch.float16
        y.sum().backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert torch.equal(mine.grad, theirs.grad)


def test_linear_follows_pytorchs_choice_of_tf32(on_gpu, monkeypatch):
    x, w = torch.full((64, 64), 1 + 2**-14, device="cuda"), torch.eye(64, device="cuda")
    assert torch.equal(nkt.linear(x, w), x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert torch.equal(nkt.linear(x, w), torch.ones_like(x))


@pytest.mark.parametrize(
    ("batches", "mask", "options"),
    [
        ([(), (), ()], None, {"is_causal": True}),
        ([(3,), (3,), (3,)], (40, 56), {"scale": 0.3}),
        ([(2, 4), (2, 4), (2, 4)], (2, 1, 1, 56), {}),
        ([(2, 3, 4), (2, 3, 4), (2, 3, 4)], (3, 1, 40, 56), {}),
        ([(2, 4), (1, 1), (4,)], None, {}),
        ([(1, 1), (2, 4), ()], (4, 40, 1), {}),
        ([(2, 1, 4), (3, 1), (1,)], None, {"is_causal": True}),
        ([(2, 8), (2, 2), (2, 4)], (8, 40, 56), {"enable_gqa": True}),
        ([(0, 4), (0, 4), (0, 4)], None, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("mask_is_bool", [False, True])
def test_attention_takes_pytorchs_ranks_and_broadcasts(
    normal, batches, mask, options, mask_is_bool
):
    inner = (40, 64), (56, 64), (56, 32)
    operands = [normal(*batch, *shape) for batch, shape in zip(batches, inner, strict=True)]
    masks = [] if mask is None else [normal(*mask) > -0.5 if mask_is_bool else normal(*mask)]
    o = nkt.scaled_dot_product_attention(*operands, *masks, **options)
    wide = (x.double() if x.is_floating_point() else x for x in operands + masks)
    wanted = F.scaled_dot_product_attention(*wide, **options)
    torch.testing.assert_close(o.double(), wanted, atol=2**-6, rtol=2**-7)


@pytest.mark.parametrize("name", ["causal_lower_right", "causal_upper_left"])
def test_attention_takes_pytorchs_causal_biases(normal, name):
    q, (k, v), make = normal(2, 4, 5, 64), normal(2, 2, 4, 200, 64), getattr(bias, name)
    o = nkt.scaled_dot_product_attention(q, k, v, make(5, 200))
    keep = torch.ones(5, 200, device=q.device).tril(195 * ("right" in name)).bool()
    wanted = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), keep)
    torch.testing.assert_close(o.double(), wanted, atol=2**-6, rtol=2**-7)
    with pytest.raises(nk.SpecError, match="is for the lengths"):
        nkt.scaled_dot_product_attention(q, k, v, make(5, 199))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_is_refused_by_name(normal, layout):
    x = torch.nested.nested_tensor([normal(3, 2, 16), normal(5, 2, 16)], layout=layout)
    for call in (nkt.scaled_dot_product_attention, nkt.attention, nkt.gemm, nkt.linear, nk.gemm):
        with pytest.raises(nk.UnsupportedError, match=r"nested \(jagged\) tensor"):
            call(x, x, x)


def test_what_the_drop_ins_refuse(normal):
    x, attend = normal(2, 4, 16, 16), nkt.scaled_dot_product_attention
    with pytest.raises(nk.UnsupportedError, match="float32"):
        attend(x.float(), x.float(), x.float())
    with pytest.raises(nk.SpecError, match="batch axes broadcast"):
        attend(x, x[:, :2], x[:, :2])
    with pytest.raises(nk.SpecError, match="attn_mask has shape"):
        attend(x, x, x, x[..., :3])
    with pytest.raises(nk.SpecError, match="in_features"):
        nkt.linear(x, x[0, 0, :, :8])
    with pytest.raises(nk.SpecError, match="bias has shape"):
        nkt.linear(x, x[0, 0], x[0, 0, 0, :3])


def test_the_drop_ins_skip_the_dispatcher_unless_something_would_see_them(normal):
    class Marked(torch.Tensor):
        pass

    x, w = normal(2, 4, 16, 16), normal(8, 16).requires_grad_()

    def operators(x):
        with torch.profiler.profile() as profile:
            y = nkt.linear(x, w)
            y.sum().backward()
            o = nkt.scaled_dot_product_attention(x, x, x)
        assert type(y) is type(o) is type(x)
        return {each.name for each in profile.events() if each.name.startswith("nvrtc_kernels::")}

    assert operators(x) == set()
    assert operators(x.as_subclass(Marked)) == {"nvrtc_kernels::linear", "nvrtc_kernels::attention"}


def test_autocast_casts_a_weight_once(on_gpu, normal):
    x, w = normal(4, 16), normal(8, 16, dtype=torch.float32).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16), torch.profiler.profile() as profile:
        results = [nkt.linear(x, w) for _ in range(3)]
    assert [each.name for each in profile.events()].count("aten::_to_copy") == 1
    sum(results).sum().backward()
    torch.testing.assert_close(w.grad, 3 * x.float().sum(0).expand(8, -1), atol=0.1, rtol=2**-6)
