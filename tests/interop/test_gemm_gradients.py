"""The gradients of `gemm` and `grouped_gemm`, against autograd's in float64."""

from math import prod

import pytest
import torch

import nvrtc_kernels.interop.torch as nkt
from tests.interop.test_operators import Calls
from tests.support.torch_expressions import evaluate

M, N, K, ENDS = 24, 40, 32, [5, 5, 17, 21]

# Each epilogue, and the shapes of its tensors.
EPILOGUES = {
    "acc": {},
    "gelu(acc + bias) * s": {"bias": (N,)},
    "silu(acc0) * (acc1 + 1) + r": {"r": (M, N)},
    "(t := tanh(acc * gain)), sum_n(t * t), sum_m(acc * acc * one)": {"gain": (M, 1), "one": ()},
    "max_n(acc + bias), max_m(relu(acc))": {"bias": (N,)},
    "relu(acc + table[g, n]) * table[g, (m + n) % 50 - 3]": {"table": (len(ENDS), N)},
}
SHAPES = {
    "matrices": ((M, K), (K, N)),
    "shared weights": ((2, 2, M, K), (K, N)),
    "broadcast": ((2, 1, M, K), (2, K, N)),
    "groups": ((M, K), (len(ENDS), K, N)),
    "groups along K": ((M, 24), (24, N)),
}


def expected(epilogue, a, b, c, inputs, kind, alpha, beta):
    arange = lambda size: torch.arange(size, device=a.device)
    of_rows = (arange(M)[:, None] >= torch.tensor(ENDS, device=a.device)).sum(1)
    member = of_rows == arange(len(ENDS))[:, None]
    if kind == "groups":
        accs = [(member[..., None] * a @ x).sum(0) for x in b]
    else:
        accs = [(a * member[:, None] if kind == "groups along K" else a) @ x for x in b]
    accs = [alpha * x + (0 if c is None else beta * c) for x in accs]
    shape, live = accs[0].shape, True
    names = {"m": arange(M)[:, None], "n": arange(N), **inputs}
    names["g"] = arange(prod(shape[:-2])).view(*shape[:-2], 1, 1)
    names |= dict(zip(["acc0", "acc1"] if b[1:] else ["acc"], accs, strict=True))
    names |= {"sum_m": lambda x: x.sum(-2), "max_m": lambda x: x.amax(-2)}
    if kind == "groups":
        names["g"], live = of_rows[:, None], of_rows < len(ENDS)
        names["sum_m"] = lambda x: member.double() @ x
        names["max_m"] = lambda x: x.where(member[..., None], -torch.inf).amax(-2)
    names |= {"sum_n": lambda x: x.sum(-1) * live, "max_n": lambda x: x.amax(-1) * live}
    results = evaluate(f"{epilogue},", names)
    is_padded = lambda x: kind == "groups" and x.shape == shape
    return [x * live[:, None] if is_padded(x) else x for x in results]


def assert_near(found, wanted, dtype):
    assert found.shape == wanted.shape
    found, wanted = found.double().nan_to_num(neginf=0), wanted.nan_to_num(neginf=0)
    assert (found - wanted).norm() <= 3 * torch.finfo(dtype).eps * wanted.norm() + 1e-30


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_every_float_gets_its_gradient(normal, device, epilogue, kind):
    dtype = torch.float16 if "max_n" in epilogue else torch.bfloat16
    new = lambda *shape: normal(*shape, dtype=dtype).requires_grad_()
    (shape_a, shape_b), is_grouped = SHAPES[kind], "groups" in kind
    a, b = new(*shape_a), [new(*shape_b) for _ in range(1 + ("acc0" in epilogue))]
    tensors = {name: new(*shape) for name, shape in EPILOGUES[epilogue].items()}
    c = None if is_grouped else new(N)
    options = {"epilogue": epilogue, "inputs": tensors | {"s": 0.75}, "alpha": 0.25}
    weights = tuple(b) if b[1:] else b[0]
    if is_grouped:
        results = nkt.grouped_gemm(a, weights, torch.tensor(ENDS, device=device).int(), **options)
    else:
        results = nkt.gemm(a, weights, c, beta=-0.5, **options)
    results = results if isinstance(results, tuple) else [results]

    leaves = [a, *b, *tensors.values(), *[c] * (c is not None)]
    wide = {x: x.detach().double().requires_grad_() for x in leaves}
    inputs = {name: wide[x] for name, x in tensors.items()} | {"s": 0.75}
    wanted = expected(
        epilogue, wide[a], [wide[x] for x in b], wide.get(c), inputs, kind, 0.25, -0.5
    )
    upstream = [torch.rand_like(x) * (x != -torch.inf) for x in results]
    found = torch.autograd.grad(results, leaves, upstream)
    exact = torch.autograd.grad(wanted, list(wide.values()), [x.double() for x in upstream])
    for x, y in zip([*results, *found], [*wanted, *exact], strict=True):
        assert_near(x, y, dtype)


@pytest.mark.parametrize("shapes", [((8,), (8, 6)), ((2, 4, 8), (8,)), ((8,), (8,))], ids=str)
def test_vectors_and_second_derivatives(normal, shapes):
    a, b = (normal(*shape, dtype=torch.float64).requires_grad_() for shape in shapes)
    bias = torch.randn_like(a @ b).requires_grad_()

    def call(a, b, bias):
        epilogue = "sin(acc + x) * x, sum_n(acc * acc), sum_m(acc * x)"
        return nkt.gemm(a, b, epilogue=epilogue, inputs={"x": bias})

    assert torch.autograd.gradcheck(call, (a, b, bias), fast_mode=True)
    assert torch.autograd.gradgradcheck(call, (a, b, bias), fast_mode=True)


def test_the_weights_gradient_of_a_grouped_gemm_is_one_call_in_their_own_layout(normal, device):
    x, w = normal(M, K), normal(len(ENDS), N, K).requires_grad_()
    y = nkt.grouped_gemm(x, w.mT, torch.tensor(ENDS, device=device).int())
    upstream = torch.ones_like(y)
    with Calls() as seen:
        (found,) = torch.autograd.grad(y, w, upstream)
    views = ("view", "transpose", "detach", "new_empty")
    assert [str(x) for x, _ in seen if not any(y in str(x) for y in views)] == [
        "nvrtc_kernels.gemm.default"
    ]
    assert found.is_contiguous()
    assert not found[1].any()


def test_only_a_curved_epilogue_saves_its_preactivation(normal):
    x, w, bias = (normal(*shape).requires_grad_() for shape in ((M, K), (K, N), (N,)))
    for epilogue, count in (
        ("acc + bias", 1),
        ("relu(acc + bias)", 2),
        ("exp(acc + bias), acc + bias", 2),
    ):
        with Calls() as seen:
            nkt.gemm(x, w, epilogue=epilogue, inputs={"bias": bias})
        operator, arguments = seen[0]
        assert len(operator(*arguments)) == count
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_it_trains_under_the_compiler_and_under_transforms(normal):
    def loss(x, w, bias):
        y, squares = nkt.gemm(x, w, epilogue="gelu(acc + b), sum_n(acc * acc)", inputs={"b": bias})
        return y.float().sum() + squares.sum()

    leaves = [normal(*shape).requires_grad_() for shape in ((3, M, K), (K, N), (N,))]
    wanted = torch.autograd.grad(loss(*leaves), leaves)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, torch.autograd.grad(compiled(*leaves), leaves), wanted))
    assert torch.equal(torch.vmap(torch.func.grad(loss), (0, None, None))(*leaves), wanted[0])


def test_frozen_fp8_weights_pass_a_gradient_on(normal):
    x, w = normal(M, 128).requires_grad_(), nkt.quantize(normal(N, 128), block=(1, 32))
    nkt.gemm(x, w.mT, epilogue="tanh(acc / 16)").float().sum().backward()
    wide = x.detach().double().requires_grad_()
    torch.tanh(wide @ nkt.dequantize(w).double().T / 16).sum().backward()
    assert_near(x.grad, wide.grad, torch.bfloat16)
