"""Attention against cuDNN."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_attention
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row


def dense() -> Iterator[Row]:
    for shape in (
        (8, 16, 16, 2048, 128),
        (2, 16, 16, 8192, 128),
        (2, 32, 32, 8192, 64),
        (2, 8, 8, 8192, 256),
    ):
        for causal in (False, True):
            yield race_attention(*shape, causal=causal)
    yield race_attention(1, 64, 8, 16384, 128, causal=True)
    yield race_attention(3, 4, 4, 1024, 128, causal=True)


def padded() -> Iterator[Row]:
    yield race_attention(8, 16, 16, 4096, 128, causal=True, shortest=1024)
    yield race_attention(8, 16, 16, 4096, 128, biased=True)


def wide() -> Iterator[Row]:
    """cuDNN has no such heads, so PyTorch runs its memory-efficient kernel."""

    def make_entrants(head_dim: int) -> Entrants:
        q, k, v, out = normal(4, 2, 8, 4096, head_dim)
        return Entrants(
            lambda: attention(q, k, v, causal=True, out=out),
            lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            (q, k, v),
        )

    for head_dim in (320, 512):
        flops = 2 * 2 * 8 * 4096**2 * head_dim
        yield race(f"2,8/8,4096,{head_dim}, causal", flops, partial(make_entrants, head_dim))


def race_attention(
    batch: int,
    heads: int,
    heads_kv: int,
    length: int,
    head_dim: int,
    *,
    causal: bool = False,
    shortest: int | None = None,
    biased: bool = False,
) -> Row:
    lengths = np.random.default_rng(0).integers(shortest or length, length + 1, batch)

    def make_entrants() -> Entrants:
        operands = [normal(batch, count, length, head_dim) for count in (heads, heads_kv, heads_kv)]
        options: dict[str, Any] = {"causal": causal}
        if shortest:
            on_device = torch.tensor(lengths, dtype=torch.int32, device="cuda")
            options |= {"seq_len_q": on_device, "seq_len_kv": on_device}
        if biased:
            options["bias"] = normal(1, heads, length, length)
        out = torch.empty_like(operands[0])
        return Entrants(
            lambda: attention(*operands, **options, out=out),
            cudnn_attention(*operands, **options),
            operands,
        )

    features = {"causal": causal, f"lengths from {shortest}": shortest, "bias": biased}
    words = [f"{batch},{heads}/{heads_kv},{length},{head_dim}", *filter(features.get, features)]
    flops = 4 * heads * head_dim * int((lengths**2).sum()) / (2 if causal else 1)
    return race(", ".join(words), flops, make_entrants)
