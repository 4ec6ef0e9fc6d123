"""The attention function that a model calls."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.auto_docstring import ModelArgs

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch import attention
from nvrtc_kernels.interop.torch.schema import autocast
from nvrtc_kernels.interop.transformers.masks import LazyMask, empty_rows, is_plainly_causal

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
    if dropout:
        raise UnsupportedError(f"Attention's dropout is {dropout}. Call model.eval().")
    if output_attentions:
        raise UnsupportedError('The weights are never stored. Use attn_implementation="eager".')
    for name, given in others.items():
        if given is not None and name not in _HARMLESS:
            raise UnsupportedError(
                f"This model's attention is given {name}, whose effect we do not know. Leave it "
                'out, or use attn_implementation="eager".'
            )

    options = _masking(attention_mask, key.shape[2])
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = {"causal": bool(is_causal) and query.shape[2] > 1, "align": "top_left"}
    inputs = {}
    if position_bias is not None and "bias" in options:
        options["score"], inputs["position"] = "s + position", position_bias
    elif position_bias is not None:
        options["bias"] = position_bias
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        inputs |= _documents(query, key, cu_seq_lens_q, cu_seq_lens_k)
        inputs |= {"keep": options["mask"]} if "mask" in options else {}
        options["mask"] = "doc_q[b, i] == doc_k[b, j]" + " and keep" * ("keep" in inputs)
    q, k, v = autocast(query), autocast(key), autocast(value)
    o = attention(q, k, v, scale=scaling, softcap=softcap, sinks=s_aux, inputs=inputs, **options)
    o = o.transpose(1, 2)
    if isinstance(attention_mask, LazyMask) and s_aux is None:
        o = _fill_empty_rows(o, v, empty_rows(attention_mask))
    return o.contiguous(), None


def _masking(mask: Tensor | None, keys: int) -> dict[str, Any]:
    if isinstance(mask, LazyMask):
        if mask.dense is None and mask.keep.dim() == 0:
            return {"causal": is_plainly_causal(mask), "align": "top_left"}
        mask = mask.keep if mask.dense is None else mask.dense
    if mask is None:
        return {}
    return {"mask" if mask.dtype is torch.bool else "bias": mask[..., :keys]}


def _fill_empty_rows(o: Tensor, v: Tensor, is_empty: Tensor | None) -> Tensor:
    """Eager attention weighs all keys alike where it sees none. A recurrent layer may read that."""
    if is_empty is None:
        return o
    means = v.mean(2).repeat_interleave(o.shape[2] // v.shape[1], 1)
    return torch.where(is_empty.transpose(1, 2), means[:, None], o)


def _documents(
    query: Tensor, key: Tensor, offsets_q: Tensor | None, offsets_k: Tensor | None
) -> dict[str, Tensor]:
    """Each token's document. As in FlashAttention, the offsets count through the whole batch."""
    batch, _, length, _ = query.shape
    if offsets_q is None or offsets_k is None or key.shape[2] != length:
        raise UnsupportedError(
            f"There are {length} queries and {key.shape[2]} keys in packed documents. Give both "
            "cu_seq_lens_q and cu_seq_lens_k, and no cache of earlier keys."
        )
    tokens = torch.arange(batch * length, device=query.device).view(batch, length)
    return {
        name: torch.bucketize(tokens, offsets.to(tokens), out_int32=True, right=True)
        for name, offsets in (("doc_q", offsets_q), ("doc_k", offsets_k))
    }
