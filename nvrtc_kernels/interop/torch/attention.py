"""`torch.ops.nvrtc_kernels.attention`."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from nvrtc_kernels.core.errors import SpecError, UnsupportedError, suggest
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.ops.attention import function

_PACKING = ("offsets_q", "offsets_kv", "max_len_q", "max_len_kv")

# Each option's type in the schema. One that is None is not passed on.
_OPTIONS = {
    **dict.fromkeys(("seq_len_q", "seq_len_kv", "start_kv", "page_table"), "Tensor?"),
    **dict.fromkeys(("bias", "alibi_slopes", "sinks", *_PACKING[:2]), "Tensor?"),
    **dict.fromkeys(_PACKING[2:], "SymInt?"),
    **dict.fromkeys(("scale", "softcap"), "float?"),
    **dict.fromkeys(("align", "score", "precision"), "str?"),
    **dict.fromkeys(("causal", "return_stats"), "bool?"),
    "out_dtype": "ScalarType?",
}
_MASKING = {"mask_tensor": "Tensor?", "mask": "str?", "left": "SymInt?", "right": "SymInt?"}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Tensor | str | None = None,
    window: tuple[int | None, int | None] | None = None,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`nk.attention` as an operator. It has no gradient, `return_amax`, `out` or `config`."""
    for name in options:
        if name not in _OPTIONS:
            raise SpecError(f"attention has no option {name!r}. {suggest(name, _OPTIONS)}")
    if window is not None and (not isinstance(window, (tuple, list)) or len(window) != 2):
        raise SpecError(f"window is {window!r}. Give (left, right), with None for an open side.")
    operands, scaled = schema.flatten_scaled([q, k, v])
    given, values = schema.flatten_inputs(inputs), [options.get(name) for name in _OPTIONS]
    masks = (None, mask) if isinstance(mask, str) else (mask, None)
    arguments = (operands, *scaled, *given, *masks, *(window or (None, None)), *values)
    schema.refuse_gradients("attention", arguments)
    o, stats = _operator(*arguments)
    return (o, stats) if options.get("return_stats") else o


def attention_varlen(
    q: Any, k: Any, v: Any, offsets_q: Tensor, offsets_kv: Tensor | None = None, **options: Any
) -> Any:
    """`nk.attention_varlen`, likewise."""
    return attention(q, k, v, offsets_q=offsets_q, offsets_kv=offsets_kv, **options)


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
    align = "top_left"
    if isinstance(attn_mask, CausalBias):
        attn_mask, is_causal, align = None, True, _alignment(attn_mask, query, key, is_causal)
    schema.refuse_unfit("attention", (query, key, value, attn_mask))
    q, k, v, attn_mask = (schema.autocast(each) for each in (query, key, value, attn_mask))
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"query is {q.dtype}, which has no kernel. Use fp16 or bf16.")
    # Shared heads broadcast like one.
    shared = [x[..., :1, :, :] if enable_gqa and x.dim() > 2 else x for x in (k, v)]
    batch = schema.broadcast_batches("attention", q, *shared)
    outer, heads = batch[:-1], batch[-1] if batch else 1

    def with_four_axes(x: Tensor) -> Tensor:
        inner = (1, 1, 1, *x.shape)[-3:]
        return x.expand((*outer, *inner)).reshape((prod(outer), *inner))

    masking = {}
    if attn_mask is not None:
        schema.require_broadcast("attn_mask", attn_mask, (*batch, q.shape[-2], k.shape[-2]))
        masking = {"mask" if attn_mask.dtype is torch.bool else "bias": with_four_axes(attn_mask)}
    q, k, v = with_four_axes(q).expand(-1, heads, -1, -1), with_four_axes(k), with_four_axes(v)
    o = attention(q, k, v, scale=scale, causal=is_causal, align=align, **masking)
    return o.view((*batch, *o.shape[2:]))


def _alignment(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> str:
    """Of what PyTorch's causal_upper_left or causal_lower_right gave, which holds no values."""
    have, made_for = (query.shape[-2], key.shape[-2]), (bias.seq_len_q, bias.seq_len_kv)
    if is_causal:
        raise SpecError("attn_mask is a causal bias, and is_causal is set too. Give just one.")
    if have != made_for:
        raise SpecError(f"attn_mask is for the lengths {made_for}, but those are {have}.")
    return "bottom_right" if bias.variant is CausalVariant.LOWER_RIGHT else "top_left"


def _allocate(operands: list[Tensor], **options: Any) -> tuple[Tensor, Tensor]:
    schema.refuse_gradients("attention", [operands, *options.values()])
    q, _, v = operands
    dtype = options["out_dtype"] or (torch.bfloat16 if q.element_size() == 1 else q.dtype)
    shape = (*q.shape[:-1], *v.shape[-1:])
    order = (0, 2, 1, 3) if q.dim() == 4 and q.stride(1) < q.stride(2) else range(len(shape))
    o = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=q.device)
    rows = shape[:-1] if options["offsets_q"] is None else shape[1::-1]
    return o, q.new_empty(rows if options["return_stats"] else (0,), dtype=torch.float32)


def _run(out: tuple[Tensor, Tensor], operands: list[Tensor], **options: Any) -> None:
    mask_tensor, mask, *window = map(options.pop, _MASKING)
    attend: Any = function.attention if options["offsets_q"] is None else function.attention_varlen
    attend(
        *schema.restore_scaled(operands, *map(options.pop, schema.SCALED)),
        inputs=schema.restore_inputs(*map(options.pop, schema.INPUTS)),
        mask=mask if mask_tensor is None else mask_tensor,
        window=window,
        out=out if options["return_stats"] else out[0],
        **{name: options[name] for name in _OPTIONS if options[name] is not None},
    )


_PARAMETERS = {"operands": "Tensor[]", **schema.SCALED, **schema.INPUTS, **_MASKING, **_OPTIONS}
_operator = schema.define("attention", _PARAMETERS, "(Tensor, Tensor)", _run, _allocate)
