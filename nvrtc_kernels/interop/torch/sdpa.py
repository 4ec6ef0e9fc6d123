"""A drop-in for PyTorch's `scaled_dot_product_attention`."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.nn.attention.bias import CausalBias, CausalVariant

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.attention import attention
from nvrtc_kernels.interop.torch.eager import autocast, is_plain_eager

_DTYPES = torch.float16, torch.bfloat16


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for PyTorch's, in fp16 and bf16, with gradients."""
    options: Any = {"dropout": dropout_p} if dropout_p else {}
    if attn_mask is None and _needs_no_views(query, key, value, enable_gqa):
        return attention(
            query, key, value, scale=scale, causal=is_causal, align="top_left", **options
        )
    align = "top_left"
    if isinstance(attn_mask, CausalBias):
        attn_mask, is_causal, align = None, True, _alignment(attn_mask, query, key, is_causal)
    schema.refuse_unfit("attention", (query, key, value, attn_mask))
    q, k, v, attn_mask = (autocast(each) for each in (query, key, value, attn_mask))
    if q.dtype not in _DTYPES:
        raise UnsupportedError(f"query is {q.dtype}, which has no kernel. Use fp16 or bf16.")
    batch = _broadcast_batches(q, k, v, enable_gqa)
    outer, heads = batch[:-1], batch[-1] if batch else 1

    def with_four_axes(x: Tensor) -> Tensor:
        inner = (1, 1, 1, *x.shape)[-3:]
        return x.expand((*outer, *inner)).reshape((prod(outer), *inner))

    if attn_mask is not None:
        schema.require_broadcast("attn_mask", attn_mask, (*batch, q.shape[-2], k.shape[-2]))
        # Left unexpanded where it can be, so that its gradient is no larger than it is.
        is_shared = all(size == 1 for size in attn_mask.shape[:-3])
        mask = attn_mask.reshape(attn_mask.shape[-3:]) if is_shared else with_four_axes(attn_mask)
        options["mask" if attn_mask.dtype is torch.bool else "bias"] = mask
    q, k, v = with_four_axes(q).expand(-1, heads, -1, -1), with_four_axes(k), with_four_axes(v)
    o = attention(q, k, v, scale=scale, causal=is_causal, align=align, **options)
    return o.view((*batch, *o.shape[2:]))


def _broadcast_batches(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Of all but the last two axes. Shared heads broadcast like one."""
    shared = [(*x.shape[:-3], 1) if enable_gqa and x.dim() > 2 else x.shape[:-2] for x in (k, v)]
    batches = [q.shape[:-2], *shared]
    try:
        if all(each.dim() >= 2 for each in (q, k, v)):
            return tuple(torch.broadcast_shapes(*batches)) if any(batches) else ()
    except RuntimeError:
        pass
    shapes = " and ".join([str(tuple(each.shape)) for each in (q, k, v)])
    raise SpecError(f"attention has shapes {shapes}. Give matrices whose batch axes broadcast.")


def _needs_no_views(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    if not is_plain_eager(q, k, v) or q.dtype not in _DTYPES or _is_any_autocast_enabled():
        return False
    try:
        (batch, heads, _, _), (batch_k, heads_k, _, _), (batch_v, heads_v, _, _) = (
            q.shape,
            k.shape,
            v.shape,
        )
    except (ValueError, RuntimeError):  # another rank, or a nested tensor
        return False
    return batch == batch_k == batch_v and (enable_gqa or heads == heads_k == heads_v)


def _alignment(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> str:
    """Of what PyTorch's causal_upper_left or causal_lower_right gave, which holds no values."""
    have, made_for = (query.shape[-2], key.shape[-2]), (bias.seq_len_q, bias.seq_len_kv)
    if is_causal:
        raise SpecError("attn_mask is a causal bias, and is_causal is set too. Give just one.")
    if have != made_for:
        raise SpecError(f"attn_mask is for the lengths {made_for}, but those are {have}.")
    return "bottom_right" if bias.variant is CausalVariant.LOWER_RIGHT else "top_left"
