"""A mixture of experts against PyTorch's grouped GEMM under Inductor, and in 4 bits against 16."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from nvrtc_kernels.interop.torch.moe_operator import moe
from nvrtc_kernels.ops.quantize.api import dequantize
from nvrtc_kernels.ops.weights.api import quantize_weights
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row
from nvrtc_kernels.testbed.bench.training import through_autograd


class Layer(NamedTuple):
    experts: int
    top: int
    hidden: int
    intermediate: int

    def weights(self) -> tuple[Any, Any]:
        """As Transformers stores them."""
        count, _, hidden, width = self
        gate_up, down = normal(count, 2 * width, hidden), normal(count, hidden, width)
        return gate_up.mul_(hidden**-0.5), down.mul_(width**-0.5)

    def tokens(self, count: int) -> tuple[Any, Any, Any]:
        """x, and the experts and weights that a random router gives it."""
        scores, experts = normal(count, self.experts, dtype=torch.float32).topk(self.top)
        return normal(count, self.hidden), experts, scores.softmax(-1).bfloat16()

    def case(self, tokens: int) -> tuple[str, float]:
        name = "{} x {} experts, top {}, H {}, I {}".format(tokens, *self)
        return name, 6 * tokens * self.top * self.hidden * self.intermediate


LAYERS = Layer(128, 8, 2048, 768), Layer(8, 2, 4096, 14336), Layer(32, 4, 2880, 2880)
RUNS = (1, False), (64, False), (8192, False), (8192, True)  # tokens, and whether it trains


def against_inductor() -> Iterator[Row]:
    return (race_inductor(layer, *run) for layer, run in product(LAYERS, RUNS))


def in_four_bits() -> Iterator[Row]:
    return (race_mxfp4(layer, tokens) for layer, tokens in product(LAYERS, (1, 8, 64)))


def ours(experts: Any, x: Any, weights: Any, gate_up: Any, down: Any) -> Any:
    return moe(x, experts, weights, gate_up.mT, down.mT, fused="concatenated")


def stock(experts: Any, x: Any, weights: Any, gate_up: Any, down: Any) -> Any:
    ids, order = experts.flatten().sort()
    numbers = torch.arange(len(down), device=x.device)
    offsets = torch.searchsorted(ids, numbers, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // experts.shape[1]], gate_up.mT, offsets).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offsets)
    back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[back.view_as(experts)].float() * weights[..., None]).sum(1).to(x.dtype)


def race_inductor(layer: Layer, tokens: int, trains: bool) -> Row:
    torch.compiler.reset()
    stored, peer = layer.weights(), torch.compile(stock, dynamic=False, fullgraph=True)

    def make_entrants() -> Entrants:
        x, experts, weights = layer.tokens(tokens)
        sides: list[Any] = [partial(side, experts, x, weights, *stored) for side in (ours, peer)]
        if trains:
            dy, leaves = torch.randn_like(x), (x, weights, *stored)
            steps = (through_autograd(partial(side, experts), dy, leaves) for side in (ours, peer))
            sides = [partial(_by_matrix, step) for step in steps]
        sides[1]()  # compiles
        return Entrants(sides[0], sides[1], _read(stored, experts))

    case, flops = layer.case(tokens)
    return race(case + ", with gradients" * trains, flops * (1 + 2 * trains), make_entrants)


def race_mxfp4(layer: Layer, tokens: int) -> Row:
    gate_up, down = layer.weights()
    gate, up, down = (quantize_weights(x, "mxfp4") for x in (*gate_up.chunk(2, 1), down))
    wide = torch.cat([dequantize(gate), dequantize(up)], 1), dequantize(down)

    def make_entrants() -> Entrants:
        x, experts, weights = layer.tokens(tokens)
        return Entrants(
            lambda: moe(x, experts, weights, (gate.mT, up.mT), down.mT),
            partial(ours, experts, x, weights, *wide),
            _read([each._bytes for each in (gate, up, down)], experts),
        )

    return race(*layer.case(tokens), make_entrants)


def _read(weights: Any, experts: Any) -> list[Any]:
    """As much of them as a call reads, so that the race rotates through enough routings."""
    return [each[: experts.numel()] for each in weights]


def _by_matrix(step: Any) -> tuple[Any, ...]:
    """The race then judges each matrix of a gradient as a whole."""
    return tuple(each.reshape(1, -1, *each.shape[-2:]) for each in step())
