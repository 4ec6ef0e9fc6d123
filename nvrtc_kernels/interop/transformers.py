"""Importing this gives Hugging Face Transformers `attn_implementation="nvrtc_kernels"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch import attention

__all__ = ["IMPLEMENTATION"]

IMPLEMENTATION = "nvrtc_kernels"

# Models with sparse attention give their choice of keys in these, and leave it out of the mask.
_KEY_CHOICES = ("indices", "block_indices")


def _attend(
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
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise UnsupportedError(f"Attention's dropout is {dropout}. Call model.eval().")
    for name in _KEY_CHOICES:
        if others.get(name) is not None:
            raise UnsupportedError(f"This model's attention takes {name}. Use its default one.")
    if others.get("output_attentions"):
        raise UnsupportedError('The weights are never stored. Use attn_implementation="eager".')

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if attention_mask is None:
        # A lone query is the last, and sees every key. Longer ones start at the first key.
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if is_causal and query.shape[2] > 1:
            options |= {"causal": True, "align": "top_left"}
    elif attention_mask.dtype is torch.bool:
        options["mask"] = attention_mask[..., : key.shape[2]]
    else:
        options["bias"] = attention_mask[..., : key.shape[2]]
    if position_bias is not None and "bias" in options:
        options |= {"score": "s + position", "inputs": {"position": position_bias}}
    elif position_bias is not None:
        options["bias"] = position_bias
    return attention(query, key, value, **options).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
# Without a mask function of its own, an implementation is given no mask, and padding is lost. This
# one makes a boolean mask of any pattern, whose hidden tiles we skip, or none if it is plain.
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
