"""Seeded programs of products, pointwise operations, views and reductions."""

import random

import torch
import torch.nn.functional as F

WIDTH = 32

UNARY = [
    F.gelu,
    F.silu,
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    F.softplus,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.layer_norm(x, (WIDTH,)),
    lambda x: x.softmax(-1) * 8,
    lambda x: (x * 0.5) ** 2,
    lambda x: 1 - x / 3,
    lambda x: x.to(torch.promote_types(x.dtype, torch.float32)).erf().to(x.dtype),
    lambda x: x.flip(-1),
    lambda x: x.clone().mul_(0.5),
    lambda x: x.unflatten(-1, (4, 8)).tanh().flatten(-2),
    lambda x: x.transpose(0, 1).sigmoid().transpose(0, 1),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x + x.mean((0, 1)),
    lambda x: x * x.square().mean(-1, keepdim=True).add(1).rsqrt(),
]
BINARY = [
    torch.add,
    torch.mul,
    lambda x, y: torch.sub(x, y, alpha=0.5),
    lambda x, y: x / (2 + y * y),
    lambda x, y: F.silu(x) * y,
]
# Near a kink, one rounding can change a gradient by its whole size.
KINKED = [
    F.relu,
    lambda x: F.leaky_relu(x, 0.1),
    lambda x: x.clamp(-1, 1),
    lambda x: (x.abs() + 1).rsqrt(),
]
ENDINGS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.sum(-1),
    lambda x: x.sum((0, 1), keepdim=True),
    lambda x: x.sum(1),
    lambda x: x.detach().amax(-1, keepdim=True),
    lambda x: x.detach().flatten(0, 1).amax(0),
    lambda x: x.flatten(0, 1).T,
    lambda x: x.to(torch.promote_types(x.dtype, torch.float32)),
]


def random_tensors(batch, length):
    """By name. Those with a length are as large as a product, or broadcast to one."""
    shapes = {"x": (batch, length, WIDTH), "y": (batch, length, WIDTH), "one": ()}
    shapes |= {"row": (batch, length, 1), "bias": (WIDTH,), "position": (length, WIDTH)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    return tensors | {f"w{i}": torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for i in range(3)}


def random_program(seed, has_kinks):
    rng = random.Random(seed)

    def random_step(count):
        recent = lambda: max(rng.randrange(count), rng.randrange(count), rng.randrange(count))
        i, j, w, kind = recent(), recent(), f"w{rng.randrange(3)}", rng.random()
        unary, binary = (
            rng.choice(UNARY + KINKED * 2 * has_kinks),
            rng.choice(BINARY + [torch.maximum] * has_kinks),
        )
        other = rng.choice(["row", "bias", "position", "one", "y"])
        if kind < 0.1 or count == 2:
            return lambda values, t: F.linear(values[i], t[w], t["bias"])
        if kind < 0.25:
            return lambda values, t: values[i] @ t[w]
        if kind < 0.35:
            return lambda values, t: binary(values[i] @ t[w], values[i] @ t["w0"].tanh())
        if kind < 0.65:
            return lambda values, t: unary(values[-1])
        return lambda values, t: binary(values[-1], values[j] if kind < 0.8 else t[other])

    steps = [random_step(count) for count in range(2, rng.randrange(6, 14))]
    endings = [(-1 - rng.randrange(4) * bool(i), rng.choice(ENDINGS)) for i in range(3)]

    def program(tensors):
        values = [tensors["x"], tensors["y"]]
        for step in steps:
            values.append(step(values, tensors))
        return [ending(values[i]) for i, ending in endings]

    return program
