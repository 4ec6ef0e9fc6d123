"""`torch.ops.nvrtc_kernels.attention`."""

from collections.abc import Mapping
from math import prod
from typing import Any, Unpack

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.bias import CausalBias, CausalVariant

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.eager import autocast, is_plain_eager
from nvrtc_kernels.interop.torch.options import OptionSchema
from nvrtc_kernels.interop.torch.shortcuts import Shortcuts
from nvrtc_kernels.ops.attention import api
from nvrtc_kernels.ops.attention.options import (
    VARLEN,
    AttentionOptions,
    VarlenOptions,
    attention_call,
)
from nvrtc_kernels.ops.attention.problem import result_dtype, result_shapes
from nvrtc_kernels.runtime.arrays.pytorch import USUAL_TYPES

_DTYPES = torch.float16, torch.bfloat16
_OPTIONS = OptionSchema("attention", VARLEN, without=["return_amax"])
_shortcuts = Shortcuts(api.dispatcher)


def attention(q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
    """`nk.attention` as an operator. It has no gradient, `return_amax`, `out` or `config`."""
    if not is_dynamo_compiling():
        tensors = [q, k, v]
        others: list[Any] = []
        for name, value in options.items():
            if type(value) in USUAL_TYPES:
                tensors.append(value)
                others.append(name)
            else:
                others.append((name, value))
        if (o := _shortcuts.take(tensors, key := tuple(others))) is not None:
            return o
        if is_plain_eager(q, k, v, *_OPTIONS.values(options)):
            return _shortcuts.call(attention_call(q, k, v, None, options), tensors, key)
    return _attend([q, k, v], [None, None], options)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    offsets_q: Tensor,
    offsets_kv: Tensor | None = None,
    **options: Unpack[VarlenOptions],
) -> Any:
    """`nk.attention_varlen`, likewise."""
    operands = q, k, v, offsets_q, offsets_kv
    if not is_dynamo_compiling() and is_plain_eager(*operands, *_OPTIONS.values(options)):
        return api.attention_varlen(*operands, **options)
    return _attend([q, k, v], [offsets_q, offsets_kv], options)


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
    """A drop-in for PyTorch's, in fp16 and bf16, without dropout or gradients."""
    if dropout_p != 0:
        raise UnsupportedError(f"dropout_p is {dropout_p}, and there is no dropout. Give 0.")
    if attn_mask is None and _needs_no_views(query, key, value, enable_gqa):
        return attention(query, key, value, scale=scale, causal=is_causal, align="top_left")
    align = "top_left"
    if isinstance(attn_mask, CausalBias):
        attn_mask, is_causal, align = None, True, _alignment(attn_mask, query, key, is_causal)
    schema.refuse_unfit("attention", (query, key, value, attn_mask))
    q, k, v, attn_mask = (autocast(each) for each in (query, key, value, attn_mask))
    if q.dtype not in _DTYPES:
        raise UnsupportedError(f"query is {q.dtype}, which has no kernel. Use fp16 or bf16.")
    # Shared heads broadcast like one.
    shared = [x[..., :1, :, :] if enable_gqa and x.dim() > 2 else x for x in (k, v)]
    batch = schema.broadcast_batches("attention", q, *shared)
    outer, heads = batch[:-1], batch[-1] if batch else 1

    def with_four_axes(x: Tensor) -> Tensor:
        inner = (1, 1, 1, *x.shape)[-3:]
        return x.expand((*outer, *inner)).reshape((prod(outer), *inner))

    masking: Any = {}
    if attn_mask is not None:
        schema.require_broadcast("attn_mask", attn_mask, (*batch, q.shape[-2], k.shape[-2]))
        masking = {"mask" if attn_mask.dtype is torch.bool else "bias": with_four_axes(attn_mask)}
    q, k, v = with_four_axes(q).expand(-1, heads, -1, -1), with_four_axes(k), with_four_axes(v)
    o = attention(q, k, v, scale=scale, causal=is_causal, align=align, **masking)
    return o.view((*batch, *o.shape[2:]))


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


def _attend(qkv: list[Any], offsets: list[Tensor | None], options: Mapping[str, Any]) -> Any:
    operands, scaled = schema.flatten_scaled(qkv)
    arguments = (operands, *offsets, *scaled, *_OPTIONS.flatten(options))
    schema.refuse_gradients("attention", arguments)
    o, stats = _operator(*arguments)
    return (o, stats) if options.get("return_stats") else o


def _allocate(operands: list[Tensor], **flat: Any) -> tuple[Tensor, Tensor]:
    schema.refuse_gradients("attention", [operands, *flat.values()])
    q, _, v = operands
    dtype = flat["out_dtype"] or schema.usual_dtype(result_dtype, q.dtype)
    shape, rows = result_shapes(q.shape, v.shape, is_varlen=flat["offsets_q"] is not None)
    order = (0, 2, 1, 3) if q.dim() == 4 and q.stride(1) < q.stride(2) else range(len(shape))
    o = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=q.device)
    return o, q.new_empty(rows if flat["return_stats"] else (0,), dtype=torch.float32)


def _run(out: tuple[Tensor, Tensor], operands: list[Tensor], **flat: Any) -> None:
    q, k, v = schema.restore_scaled(operands, *map(flat.pop, schema.SCALED))
    options = _OPTIONS.restore(flat)
    options["out"] = out if flat["return_stats"] else out[0]
    if flat["offsets_q"] is None:
        api.attention(q, k, v, **options)
    else:
        api.attention_varlen(q, k, v, flat["offsets_q"], flat["offsets_kv"], **options)


_OPERANDS = {"operands": "Tensor[]", "offsets_q": "Tensor?", "offsets_kv": "Tensor?"}
_PARAMETERS = _OPERANDS | schema.SCALED | _OPTIONS.parameters
_operator = schema.define("attention", _PARAMETERS, "(Tensor, Tensor)", _run, _allocate)
