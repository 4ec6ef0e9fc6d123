"""The attention function that a model calls."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from transformers.utils.auto_docstring import ModelArgs

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch import attention
from nvrtc_kernels.interop.torch.eager import autocast
from nvrtc_kernels.interop.transformers.documents import attend_documents
from nvrtc_kernels.interop.transformers.masks import LazyMask

# A model passes on whatever it was called with. None of these changes what attention computes.
_HARMLESS = {
    *vars(ModelArgs),  # the inputs that Transformers documents for whole models
    *("sliding_window", "cache_position"),  # the mask reflects these
    *("max_length_q", "max_length_k", "deterministic"),  # hints for FlashAttention
    *("seq_idx", "shift_labels", "num_items_in_batch"),  # for other layers, and the loss
}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if output_attentions:
        raise UnsupportedError('The weights are never stored. Use attn_implementation="eager".')
    require_harmless(others)

    mask = attention_mask
    if isinstance(mask, LazyMask) and _is_intact(mask, query, key):
        options = _options_of(mask)
    elif mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = {"causal": bool(is_causal) and query.shape[2] > 1, "align": "top_left"}
    else:
        mask = mask[..., : key.shape[2]]
        options = {"mask" if mask.dtype is torch.bool else "bias": mask}
    lazy = mask if isinstance(mask, LazyMask) else None
    if position_bias is not None and "bias" in options:
        options |= {"score": "s + position", "inputs": {"position": position_bias}}
    elif position_bias is not None:
        options["bias"] = position_bias
    options["scale"] = scaling
    if dropout and getattr(module, "training", True):  # as eager attention has it
        options["dropout"] = dropout
    if softcap is not None or s_aux is not None:
        options |= {"softcap": softcap, "sinks": s_aux}
    q, k, v = query, key, value
    if is_dynamo_compiling() or _is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)

    has_offsets = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if has_offsets or (lazy is not None and lazy.documents is not None):
        o = attend_documents(q, k, v, (cu_seq_lens_q, cu_seq_lens_k), lazy, options)
    else:
        o = attention(q, k, v, **options).transpose(1, 2)
    if lazy is not None and lazy.empty is not None and s_aux is None:
        o = _fill_empty_rows(o, v, lazy.empty)
    return o.contiguous(), None


def require_harmless(others: dict[str, Any]) -> None:
    for name, given in others.items():
        if given is not None and name not in _HARMLESS:
            raise UnsupportedError(
                f"This model's attention is given {name}, whose effect we do not know. Leave it "
                'out, or use attn_implementation="eager".'
            )


def _is_intact(mask: LazyMask, query: Tensor, key: Tensor) -> bool:
    (batch, _, queries, keys), shape = mask.shape, query.shape
    fits = batch in (1, shape[0]) and queries == shape[2] and keys == key.shape[2]
    return mask.dense is None and fits


def _options_of(mask: LazyMask) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": mask.causal, "align": mask.align}
    if mask.window is not None:
        options["window"] = mask.window
    if mask.start is not None:
        options["start_kv"] = mask.start
    if mask.length is not None:
        options["seq_len_kv"] = mask.length
    if mask.keep.dim():
        options["mask"] = mask.keep
    return options


def _fill_empty_rows(o: Tensor, v: Tensor, is_empty: Tensor) -> Tensor:
    """Eager attention weighs all keys alike where it sees none. A recurrent layer may read that."""
    means = v.mean(2).repeat_interleave(o.shape[2] // v.shape[1], 1)
    return torch.where(is_empty.transpose(1, 2), means[:, None], o)
