"""FlashInfer's paged decoding. Each function plans a batch, which is not timed."""

from collections.abc import Callable
from typing import Any

import flashinfer
import torch

_WORKSPACE_BYTES = 2**28


def plan_decoding(q: Any, k: Any, table: Any) -> Callable[..., Any]:
    """What runs (q, k, v) like these. Pools lie as (pages, page size, heads, head size)."""
    (batch, heads, _, head_dim), (_, heads_kv, page_size, _) = q.shape, k.shape
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
    last_pages = table.new_full((batch,), page_size)
    sizes = heads, heads_kv, head_dim, page_size
    wrapper.plan(*_pages(table), last_pages, *sizes, q_data_type=q.dtype, kv_data_type=k.dtype)
    return lambda q, k, v: wrapper.run(q[:, :, 0], (k.transpose(1, 2), v.transpose(1, 2)))[
        :, :, None
    ]


def plan_latent(q: Any, v: Any, table: Any, scale: float) -> Callable[..., Any]:
    """The same for latent attention, which is causal if a sequence has several queries."""
    (batch, heads, queries, head_dim), (_, _, page_size, width) = q.shape, v.shape
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace())
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * queries
    lengths = table.new_full((batch,), table.shape[1] * page_size)
    sizes = heads, width, head_dim - width, page_size
    wrapper.plan(starts, *_pages(table), lengths, *sizes, queries > 1, scale, q.dtype, v.dtype)

    def run(q: Any, k: Any, v: Any) -> Any:
        tokens = q.transpose(1, 2).flatten(0, 1)
        o = wrapper.run(tokens[..., :width], tokens[..., width:], v[:, 0], k[:, 0, :, width:])
        return o.unflatten(0, (batch, queries)).transpose(1, 2)

    return run


def _pages(table: Any) -> tuple[Any, Any]:
    starts = torch.arange(len(table) + 1, dtype=torch.int32, device="cuda") * table.shape[1]
    return starts, table.flatten()


def _workspace() -> Any:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
