"""Packed or paged prefill against our own dense kernel, and against FlashAttention-4."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nvrtc_kernels.ops.attention.api import attention, attention_varlen
from nvrtc_kernels.testbed.bench.attention import bind_flash_varlen
from nvrtc_kernels.testbed.bench.race import Call, Entrants, Peer, normal, race
from nvrtc_kernels.testbed.bench.results import Row

_BATCH, _LENGTH, _HEADS, _HEADS_KV, _HEAD_DIM = 8, 4096, 32, 8, 128
_PAGE_SIZES = None, 16, 256


def packed() -> Iterator[Row]:
    return (_race(page_size, _dense) for page_size in _PAGE_SIZES)


def against_flash_attention() -> Iterator[Row]:
    return (_race(page_size, _flash) for page_size in _PAGE_SIZES)


def _race(page_size: int | None, peer: Peer) -> Row:
    def make_entrants() -> Entrants:
        q, out = normal(2, _BATCH * _LENGTH, _HEADS, _HEAD_DIM)
        cache = normal(2, _BATCH * _LENGTH, _HEADS_KV, _HEAD_DIM)
        offsets = torch.arange(_BATCH + 1, dtype=torch.int32, device="cuda") * _LENGTH
        pages = {}
        if page_size:
            cache, table = _paged(cache, page_size)
            pages = {"page_table": table, "seq_len_kv": offsets.diff()}
        operands = q, *cache, offsets
        ours = partial(
            attention_varlen, *operands, **pages, causal=True, align="bottom_right", out=out
        )
        return Entrants(ours, peer(*operands, **pages), operands[:3])

    case = f"{_BATCH} x {_LENGTH}, " + (f"pages of {page_size}" if page_size else "packed")
    return race(case, 2 * _BATCH * _HEADS * _HEAD_DIM * _LENGTH**2, make_entrants)


def _dense(q: Any, k: Any, v: Any, offsets: Any, page_table: Any = None, **_: Any) -> Call:
    if page_table is not None:
        k, v = (x[page_table.flatten()].transpose(1, 2).flatten(0, 1) for x in (k, v))
    q, k, v = (x.unflatten(0, (_BATCH, _LENGTH)).transpose(1, 2) for x in (q, k, v))
    out = torch.empty_like(q)
    return lambda: attention(q, k, v, causal=True, out=out).transpose(1, 2).flatten(0, 1)


def _flash(
    q: Any, k: Any, v: Any, offsets: Any, page_table: Any = None, seq_len_kv: Any = None
) -> Call:
    if page_table is None:
        return partial(bind_flash_varlen(offsets), q, k, v)
    paged = bind_flash_varlen(
        offsets, cu_seqlens_k=None, page_table=page_table, seqused_k=seq_len_kv
    )
    return partial(paged, q, k.transpose(1, 2), v.transpose(1, 2))


def _paged(cache: Any, page_size: int) -> tuple[Any, Any]:
    """Pools that lie as (pages, page size, heads, head size), shuffled, and their table."""
    pages = cache.unflatten(1, (-1, page_size))
    order = torch.randperm(pages.shape[1], device="cuda")
    return pages[:, order].transpose(2, 3), order.argsort().int().view(_BATCH, -1)
