"""Attention's forward and backward passes together, against cuDNN and FlexAttention."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.ops.attention.backward.api import attention_backward
from nvrtc_kernels.ops.attention.backward.config import AttentionBackwardConfig
from nvrtc_kernels.testbed.bench import custom_attention
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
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
_FLOPS = 3.5 * 4  # for each score and channel: the backward pass counts as 2.5 forward ones

Step = Callable[[], tuple[Any, ...]]


def dense() -> Iterator[Row]:
    for shape in SHAPES:
        for causal in (False, True):
            yield race_training(*shape, causal=causal)


def dropout() -> Iterator[Row]:
    for causal in (False, True):
        yield race_training(*SHAPES[1], causal=causal, dropout=0.1)


def expressions() -> Iterator[Row]:
    for case in custom_attention.cases():
        peer = case.compile_peer()

        def make_entrants(case: Any = case, peer: Any = peer) -> Entrants:
            do, *operands = normal(4, *custom_attention.SHAPE)
            theirs = through_autograd(peer, do, operands)
            theirs()  # compiles
            return Entrants(our_step(do, operands, case.options), theirs, operands)

        yield race(case.name, 3.5 * case.flops, make_entrants)


def race_training(
    batch: int,
    heads: int,
    heads_kv: int,
    length: int,
    head_dim: int,
    *,
    causal: bool,
    dropout: float = 0,
) -> Row:
    from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_training

    def make_entrants() -> Entrants:
        do, *operands = (
            normal(batch, x, length, head_dim) for x in (heads, heads, heads_kv, heads_kv)
        )
        options: dict[str, Any] = {"causal": causal, "dropout": dropout, "seed": 0}
        peer = cudnn_training(do, *operands, causal=causal, dropout=dropout)
        # cuDNN drops other weights, so then our other family is the judge.
        judge = our_step(do, operands, options, AttentionBackwardConfig(family="portable"))
        ours = our_step(do, operands, options)
        return Entrants(ours, lambda: _by_head(peer()), operands, judge if dropout else None)

    case = f"{batch},{heads}/{heads_kv},{length},{head_dim}" + ", causal" * causal
    return race(case, _FLOPS * batch * heads * length**2 * head_dim / (1 + causal), make_entrants)


def our_step(do: Any, operands: Sequence[Any], options: dict[str, Any], config: Any = None) -> Step:
    q, k, v = operands
    o, stats = torch.empty_like(do), do.new_empty(do.shape[:3], dtype=torch.float32)
    out = [torch.empty_like(each) for each in operands]

    def step() -> tuple[Any, ...]:
        attention(q, k, v, **options, return_stats=True, out=(o, stats))
        return _by_head(
            attention_backward(do, q, k, v, o, stats, **options, out=out, config=config)
        )

    return step


def through_autograd(function: Callable[..., Any], do: Any, operands: Sequence[Any]) -> Step:
    def step() -> tuple[Any, ...]:
        leaves = [each.detach().requires_grad_() for each in operands]
        return _by_head(torch.autograd.grad(function(*leaves), leaves, do))

    return step


def _by_head(gradients: Sequence[Any]) -> tuple[Any, ...]:
    """Each head is judged as one row, since a query's whole gradient may be rounding noise."""
    return tuple(each.flatten(2) for each in gradients)
