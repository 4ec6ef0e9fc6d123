"""Attention's forward and backward passes together, against three peers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product, starmap
from typing import Any

import torch

from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.ops.attention.backward.api import attention_backward
from nvrtc_kernels.ops.attention.backward.config import AttentionBackwardConfig
from nvrtc_kernels.testbed.bench.attention import flash_attention, race_shape, tensors
from nvrtc_kernels.testbed.bench.custom_attention import SHAPE, Case, cases
from nvrtc_kernels.testbed.bench.race import Entrants, race
from nvrtc_kernels.testbed.bench.results import Row

# B, Hq, Hk, S and D.
SHAPES = (
    (8, 16, 16, 2048, 128),
    (2, 16, 16, 8192, 128),
    (2, 32, 8, 8192, 128),
    (2, 32, 32, 8192, 64),
    (2, 8, 8, 8192, 256),
    (32, 16, 16, 512, 64),
)
PASSES = 3.5  # the backward pass counts as 2.5 forward ones

Step = Callable[[], Any]


def dense() -> Iterator[Row]:
    return starmap(race_cudnn, product(SHAPES, (False, True)))


def against_flash_attention() -> Iterator[Row]:
    """By default, FlashAttention-4 does not give the same bits twice."""
    return starmap(race_flash_attention, product(SHAPES, (False, True)))


def dropout() -> Iterator[Row]:
    for causal in (False, True):
        yield race_cudnn(SHAPES[1], causal, dropout=0.1)


def expressions() -> Iterator[Row]:
    return (_race_custom(case, case.flex_peer()) for case in cases())


def expressions_against_flash_attention() -> Iterator[Row]:
    return (_race_custom(case, case.flash_peer(), heads_are_inner=True) for case in cases())


def race_cudnn(shape: Shape, causal: bool, dropout: float = 0) -> Row:
    from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_training

    def make_entrants() -> Entrants:
        do, *operands = tensors(shape)
        options: dict[str, Any] = {"causal": causal, "dropout": dropout, "seed": 0}
        peer = cudnn_training(do, *operands, causal=causal, dropout=dropout)
        # cuDNN drops other weights, so then our other family is the judge.
        judge = our_step(do, operands, options, AttentionBackwardConfig(family="portable"))
        return Entrants(our_step(do, operands, options), peer, operands, judge if dropout else None)

    return race_shape(shape, causal, make_entrants, PASSES)


def race_flash_attention(shape: Shape, causal: bool) -> Row:
    peer = partial(flash_attention, causal=causal)
    entrants = partial(_entrants, shape, {"causal": causal}, peer, heads_are_inner=True)
    return race_shape(shape, causal, entrants, PASSES)


def _race_custom(case: Case, peer: Callable[..., Any], heads_are_inner: bool = False) -> Row:
    entrants = partial(_entrants, SHAPE, case.options, peer, heads_are_inner)
    return race(case.name, PASSES * case.flops, entrants)


def _entrants(
    shape: Shape, options: dict[str, Any], peer: Callable[..., Any], heads_are_inner: bool
) -> Entrants:
    do, *operands = tensors(shape, heads_are_inner)
    theirs = through_autograd(peer, do, operands)
    theirs()  # compiles
    return Entrants(our_step(do, operands, options), theirs, operands)


def our_step(do: Any, operands: Sequence[Any], options: dict[str, Any], config: Any = None) -> Step:
    q, k, v = operands
    o, stats = torch.empty_like(do), do.new_empty(do.shape[:3], dtype=torch.float32)
    out = [torch.empty_like(each) for each in operands]

    def step() -> Any:
        attention(q, k, v, **options, return_stats=True, out=(o, stats))
        return attention_backward(do, q, k, v, o, stats, **options, out=out, config=config)

    return step


def through_autograd(function: Callable[..., Any], do: Any, operands: Sequence[Any]) -> Step:
    def step() -> Any:
        leaves = [each.detach().requires_grad_() for each in operands]
        return torch.autograd.grad(function(*leaves), leaves, do)

    return step
