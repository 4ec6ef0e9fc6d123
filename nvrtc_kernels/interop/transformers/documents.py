"""Attention over documents that are packed into the rows of a batch."""

from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch import attention, attention_varlen
from nvrtc_kernels.interop.transformers.masks import LazyMask

# These count from the start of a row, where varlen attention counts from that of a document.
_BY_ROW = {"mask", "bias", "score", "start_kv", "seq_len_kv"}


def attend_documents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_lens: tuple[Tensor | None, Tensor | None],
    mask: LazyMask | None,
    options: dict[str, Any],
) -> Tensor:
    """Returns (B, S, H, D). As in FlashAttention, the offsets count through the whole batch."""
    batch, _, length, _ = q.shape
    given = [each for each in cu_seq_lens if each is not None]
    if len(given) == 1 or k.shape[2] != length:
        raise UnsupportedError(
            f"There are {length} queries and {k.shape[2]} keys in packed documents. Give both "
            "cu_seq_lens_q and cu_seq_lens_k, and no cache of earlier keys."
        )
    documents, offsets = (None, None) if mask is None else (mask.documents, mask.offsets)
    if _BY_ROW & options.keys() or (documents is not None and offsets is None) or not length:
        return _with_a_mask(q, k, v, given, documents, options)

    rows = torch.arange(0, (batch + 1) * length, length, device=q.device)
    cuts = [rows] if offsets is None else [rows, offsets]
    each_side = [torch.cat([*cuts, x.to(rows)]).sort().values for x in given or [rows[:0]]]
    tokens = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    o = attention_varlen(*tokens, *[each.int() for each in each_side], **options)
    return o.unflatten(0, (batch, length))


def _with_a_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_lens: list[Tensor],
    documents: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """The mask compares each token's document, and so takes no memory either."""
    batch, _, length, _ = q.shape
    tokens = torch.arange(batch * length, device=q.device).view(batch, length)
    ids = [torch.bucketize(tokens, x.to(tokens), right=True) for x in cu_seq_lens]
    if documents is not None:  # both kinds of id rise along a row, so their sum changes with either
        ids = [each + documents for each in ids] or [documents, documents]
    inputs = {**options.get("inputs", {}), "doc_q": ids[0].int(), "doc_k": ids[1].int()}
    inputs |= {"keep": options["mask"]} if "mask" in options else {}
    text = "doc_q[b, i] == doc_k[b, j]" + " and keep" * ("keep" in inputs)
    options = options | {"mask": text, "inputs": inputs}
    return attention(q, k, v, **options).transpose(1, 2)
