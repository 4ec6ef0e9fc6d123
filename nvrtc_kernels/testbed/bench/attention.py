"""Attention against cuDNN and FlashAttention-4."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product, starmap
from typing import Any

import numpy as np
import torch

from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

# B, Hq, Hk, S and D, and whether it is causal.
_LONG = (
    (8, 16, 16, 2048, 128),
    (2, 16, 16, 8192, 128),
    (2, 32, 32, 8192, 64),
    (2, 8, 8, 8192, 256),
)
_CASES = (
    *product(_LONG, (False, True)),
    ((1, 64, 8, 16384, 128), True),
    ((3, 4, 4, 1024, 128), True),
)
# Windows of an image, an encoder, a small decoder, and a diffusion model's cross-attention.
# The last number is of keys, if that differs.
_SHORT = (
    ((1024, 8, 8, 64, 32), False, None),
    ((64, 12, 12, 256, 64), False, None),
    ((16, 16, 16, 1024, 64), True, None),
    ((8, 10, 10, 4096, 64), False, 77),
)


def dense() -> Iterator[Row]:
    return (race_attention(*shape, causal=causal) for shape, causal in _CASES)


def against_flash_attention() -> Iterator[Row]:
    return (race_flash_attention(shape, causal) for shape, causal in _CASES)


def short() -> Iterator[Row]:
    return (race_attention(*shape, causal=causal, keys=keys) for shape, causal, keys in _SHORT)


def short_against_flash_attention() -> Iterator[Row]:
    return starmap(race_flash_attention, _SHORT)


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


def race_flash_attention(shape: Shape, causal: bool, keys: int | None = None) -> Row:
    """Both sides are given its layout, with the heads inside the sequence."""

    def make_entrants() -> Entrants:
        out, *operands = tensors(shape, heads_are_inner=True, keys=keys)
        return Entrants(
            lambda: attention(*operands, causal=causal, out=out),
            lambda: flash_attention(*operands, causal=causal),
            operands,
        )

    return race_shape(shape, causal, make_entrants, keys=keys)


def flash_attention(*operands: Any, **options: Any) -> Any:
    from flash_attn.cute import flash_attn_func

    o, _ = flash_attn_func(*(x.transpose(1, 2) for x in operands), **options)
    return o.transpose(1, 2)


def bind_flash_varlen(offsets: Any, **overrides: Any) -> Callable[..., Any]:
    """FlashAttention-4's causal attention within packed sequences."""
    from flash_attn.cute import flash_attn_varlen_func

    longest = int(offsets.diff().max())
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
    options |= {"max_seqlen_q": longest, "max_seqlen_k": longest, **overrides}
    return lambda *operands: flash_attn_varlen_func(*operands, **options)[0]


def tensors(shape: Shape, heads_are_inner: bool = False, keys: int | None = None) -> list[Any]:
    """One of the result's shape, and then q, k and v."""
    batch, heads, heads_kv, length, head_dim = shape
    sizes = [(heads, length)] * 2 + [(heads_kv, keys or length)] * 2
    if heads_are_inner:
        return [normal(batch, *each[::-1], head_dim).transpose(1, 2) for each in sizes]
    return [normal(batch, *each, head_dim) for each in sizes]


def race_shape(
    shape: Shape,
    causal: bool,
    make_entrants: Callable[[], Entrants],
    passes: float = 1,
    keys: int | None = None,
) -> Row:
    """`passes` is the work, counted in forward passes."""
    return race(
        case_name(shape, keys, causal=causal), passes * flops_of(shape, causal, keys), make_entrants
    )


def flops_of(shape: Shape, causal: bool, keys: int | None = None) -> float:
    batch, heads, _, length, head_dim = shape
    return 4 * batch * heads * length * (keys or length) * head_dim / (1 + causal)


def case_name(shape: Shape, keys: int | None = None, **features: Any) -> str:
    features[f"{keys} keys"] = keys
    return ", ".join(["{},{}/{},{},{}".format(*shape), *filter(features.get, features)])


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
    keys: int | None = None,
) -> Row:
    from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_attention

    lengths = np.random.default_rng(0).integers(shortest or length, length + 1, batch)

    def make_entrants() -> Entrants:
        q = normal(batch, heads, length, head_dim)
        operands = [q, *normal(2, batch, heads_kv, keys or length, head_dim)]
        options: dict[str, Any] = {"causal": causal}
        if shortest:
            on_device = torch.tensor(lengths, dtype=torch.int32, device="cuda")
            options |= {"seq_len_q": on_device, "seq_len_kv": on_device}
        if biased:
            options["bias"] = normal(1, heads, length, length)
        out = torch.empty_like(q)
        return Entrants(
            lambda: attention(*operands, **options, out=out),
            cudnn_attention(*operands, **options),
            operands,
        )

    features = {"causal": causal, f"lengths from {shortest}": shortest, "bias": biased}
    case = case_name((batch, heads, heads_kv, length, head_dim), keys, **features)
    flops = 4 * heads * head_dim * int((lengths * (keys or lengths)).sum()) / (1 + causal)
    return race(case, flops, make_entrants)
