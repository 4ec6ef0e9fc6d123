"""Packed or paged prefill against our own dense kernel."""

from collections.abc import Iterator
from typing import Any

import torch

from nvrtc_kernels.ops.attention.api import attention, attention_varlen
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

_HEADS, _HEADS_KV, _HEAD_DIM = 32, 8, 128


def packed() -> Iterator[Row]:
    for page_size in (None, 16, 256):
        yield race_packed(8, 4096, page_size)


def race_packed(batch: int, length: int, page_size: int | None) -> Row:
    def make_entrants() -> Entrants:
        q, ours, theirs = normal(3, batch, length, _HEADS, _HEAD_DIM)
        k, v = normal(2, batch, length, _HEADS_KV, _HEAD_DIM)
        dense = [x.transpose(1, 2) for x in (q, k, v, theirs)]
        offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length
        options = {"causal": True, "align": "bottom_right", "out": ours.flatten(0, 1)}
        cache = [x.flatten(0, 1) for x in (k, v)]
        if page_size:
            *cache, table = _paged(k.transpose(1, 2), v.transpose(1, 2), page_size)
            options |= {"page_table": table, "seq_len_kv": offsets.diff()}
        return Entrants(
            lambda: attention_varlen(q.flatten(0, 1), cache[0], cache[1], offsets, **options),
            lambda: attention(*dense[:3], causal=True, out=dense[3]).transpose(1, 2).flatten(0, 1),
            (q, k, v),
        )

    case = f"{batch} x {length}, " + (f"pages of {page_size}" if page_size else "packed")
    return race(case, 2 * batch * _HEADS * _HEAD_DIM * length**2, make_entrants)


def _paged(k: Any, v: Any, page_size: int) -> tuple[Any, Any, Any]:
    """Pools that lie as (pages, page size, heads, head size), shuffled, and their table."""
    order = torch.randperm(k.shape[0] * k.shape[2] // page_size, device="cuda")

    def pool(x: Any) -> Any:
        pages = x.view(torch.uint8).transpose(1, 2).reshape(len(order), page_size, _HEADS_KV, -1)
        return pages[order].view(x.dtype).transpose(1, 2)

    return pool(k), pool(v), order.argsort().int().view(len(k), -1)
