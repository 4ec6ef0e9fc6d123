"""The attention function of continuous batching, which reads Transformers' cache in place.

Transformers lists the slot of every key that a step reads. The first layer of each group turns
that list into a page table, which the others share.
"""

from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch import attention_varlen, merge_attention
from nvrtc_kernels.interop.transformers.attention import require_harmless

_OF_OTHER_PARTS = ("logits_indices", "logits_processor_args")


def attend_paged(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cache: Any = None,
    **step: Any,
) -> tuple[Tensor, None]:
    if cache is None:
        raise UnsupportedError(
            "The paged implementation needs the cache of continuous batching. For any other call, "
            'use attn_implementation="nvrtc_kernels".'
        )
    group, place = cache.layer_index_to_group_indices[module.layer_idx]
    window = cache.sliding_windows[module.layer_idx]  # which is 1 if there is none
    kind = "full_attention" if window == 1 else "sliding_attention"
    offsets, offsets_kv, most_queries, most_keys = (
        _of_kind(step.pop(name), kind)
        for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k")
    )
    slots, written = step.pop("read_index")[group], step.pop("write_index")[group]
    require_harmless({name: x for name, x in step.items() if name not in _OF_OTHER_PARTS})

    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    pools = cache.key_cache[place], cache.value_cache[place]
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if most_queries < len(q):  # or else it only counts the tokens of a padded batch
        options["max_len_q"] = most_queries
    causal: dict[str, Any] = options | {"causal": True, "align": "bottom_right", "sinks": s_aux}
    tables = vars(cache).setdefault("_nvrtc_kernels_tables", {})

    def write() -> None:
        for pool, new in zip(pools, (k, v), strict=True):
            pool.index_copy_(0, written, new)

    if window == 1 and len(slots):
        write()
        if place == 0:
            tables[group] = _whole_blocks(slots, offsets_kv, most_keys, cache.block_size)
        k, v = _as_pages(pools, cache.block_size)
        return attention_varlen(q, k, v, offsets, **tables[group], **causal)[None], None

    # New keys would overwrite those of a sliding window, so they are attended to where they are.
    causal["window"] = None if window == 1 else (window - 1, 0)
    o, stats = attention_varlen(q, k, v, offsets, return_stats=True, **causal)
    if len(slots):
        if place == 0:
            tables[group] = _window_slots(slots, offsets, offsets_kv, most_keys, window)
        options |= tables[group] | {"return_stats": True}
        o, _ = merge_attention(
            o, stats, *attention_varlen(q, *_as_pages(pools, 1), offsets, **options)
        )
    write()
    return o[None], None


def _of_kind(given: Any, kind: str) -> Any:
    return given[kind] if isinstance(given, dict) else given


def _as_pages(pools: tuple[Tensor, Tensor], size: int) -> tuple[Tensor, Tensor]:
    k, v = (pool.unflatten(0, (-1, size)).transpose(1, 2) for pool in pools)
    return k, v


def _whole_blocks(slots: Tensor, offsets_kv: Tensor, most_keys: int, size: int) -> dict[str, Any]:
    firsts = offsets_kv[:-1, None] + torch.arange(0, most_keys, size, device=slots.device)
    table = slots[firsts.clamp(max=len(slots) - 1)] // size
    return {"page_table": table.int(), "seq_len_kv": offsets_kv.diff()}


def _window_slots(
    slots: Tensor, offsets: Tensor, offsets_kv: Tensor, most_keys: int, window: int
) -> dict[str, Any]:
    """A window is a ring, so each key is a page. Each row ends at its sequence's newest old key."""
    width, old = min(window - 1, most_keys), offsets_kv.diff() - offsets.diff()
    places = (offsets_kv[:-1] + old)[:, None] + torch.arange(-width, 0, device=slots.device)
    return {
        "page_table": slots[places.clamp(min=0)].int(),
        "start_kv": width - old,
        "seq_len_kv": torch.full_like(old, width),
        "window": (window - 1 - width, None),
        "align": "top_left",
    }
