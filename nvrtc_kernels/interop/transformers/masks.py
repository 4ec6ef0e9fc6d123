"""The masks that a model is given."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionMaskInterface, masking_utils
from transformers.utils.import_utils import is_tracing

from nvrtc_kernels.interop.transformers import patterns
from nvrtc_kernels.interop.transformers.patterns import Rule, Tensors

_boolean_mask = AttentionMaskInterface()["sdpa"]
_PARTS = ("keep", "start", "length", "documents", "offsets", "empty", "dense")


class LazyMask(Tensor):  # type: ignore[misc]
    """Eager attention's additive mask, whose values are made only if the model uses them.

    Most models hand it straight to us, and we read its rule and its parts instead. A key is
    visible if all of those allow it, and a part that is None allows every key.
    """

    keep: Tensor  # bools that broadcast to the mask. With no axes, it is just True.
    start: Tensor | None  # of each sequence's keys
    length: Tensor | None
    documents: Tensor | None  # of each token
    offsets: Tensor | None  # the same, as where each document starts
    empty: Tensor | None  # the queries that see no key
    dense: Tensor | None  # once this is made, the model may have changed it

    __torch_function__ = torch._C._disabled_torch_function_impl

    # `rule` is a plain tuple, since not every Dynamo can pass a named one to a constructor.
    @staticmethod
    def __new__(cls: Any, rule: Any, parts: Tensors, shape: Any, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts["keep"].device)

    def __init__(self, rule: Any, parts: Tensors, shape: Any, dtype: torch.dtype) -> None:
        self.causal, self.window, self.align = rule
        for name in _PARTS:
            setattr(self, name, parts.get(name))

    def __repr__(self) -> str:
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls._materialize, (arguments, keywords or {}))
        return operator(*arguments, **keywords)

    # These two let it through torch.compile.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        present = [name for name in _PARTS if getattr(self, name) is not None]
        return present, (self.causal, self.window, self.align, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, context: Any, shape: Any, strides: Any) -> Self:
        return cls(context[:3], parts, shape, context[3])

    def _materialize(self) -> Tensor:
        if self.dense is None:
            hidden = self.keep.new_full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype)
            self.dense = hidden.masked_fill_(self._visible(), 0)
        return self.dense

    def _visible(self) -> Tensor:
        i, j = (torch.arange(size, device=self.device) for size in self.shape[2:])
        start = 0 if self.start is None else self.start.reshape(-1, 1, 1, 1)
        length = self.shape[3] if self.length is None else self.length.reshape(-1, 1, 1, 1)
        ahead = j - i[:, None] - (length - self.shape[2] if self.align == "bottom_right" else 0)
        left, right = self.window or (None, None)
        visible = self.keep & (start <= j) & (j < length)
        for distance, most in ((-ahead, left), (ahead, 0 if self.causal else right)):
            visible = visible if most is None else visible & (distance <= most)
        if self.documents is not None:
            visible = visible & (self.documents[:, None, :, None] == self.documents[:, None, None])
        return visible


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **pattern: Any,
) -> Tensor | None:
    """None only where eager attention gets None, which is where every key is visible."""
    if found := _restated(q_length, kv_length, device, **pattern):
        rule, parts = found
        is_near = pattern.get("local_size") is None or kv_length < pattern["local_size"]
        if allow_is_bidirectional_skip and is_near and not parts and not rule.causal:
            return None
    else:
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        keep = _boolean_mask(
            **sizes,
            **pattern,
            device=device,
            allow_is_causal_skip=allow_is_causal_skip and not allow_is_bidirectional_skip,
            allow_is_bidirectional_skip=allow_is_bidirectional_skip,
        )
        if keep is None and allow_is_bidirectional_skip:
            return None
        # With none, it is plainly causal. A lone query is then the last, and sees every key.
        rule = Rule(causal=keep is None and q_length > 1)
        parts = {} if keep is None else {"keep": keep}
        if keep is not None and q_length > 1:
            parts["empty"] = ~keep.any(-1, keepdim=True)
    if "keep" not in parts:
        parts["keep"] = torch.ones((), dtype=torch.bool, device=device)
    return LazyMask(tuple(rule), parts, (batch_size, 1, q_length, kv_length), dtype)


def _restated(
    queries: int,
    keys: int,
    device: Any,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> tuple[Rule, Tensors] | None:
    """None if only a whole boolean mask can say it."""
    found = patterns.read_function(mask_function)
    if found is None or isinstance(kv_offset, Tensor):
        return None
    (rule, documents), parts = found, {}
    delta, end = q_offset - kv_offset, None  # the first query's own key
    is_shifted = isinstance(delta, Tensor) or delta != 0
    if is_shifted and rule != Rule():  # then the last query's key gives the diagonal its place
        rule, end = rule._replace(align="bottom_right"), delta + queries
        if not rule.causal or (not isinstance(end, Tensor) and not 0 <= end <= keys):
            return None
        if isinstance(end, Tensor) or end < keys:
            parts["length"] = torch.zeros(1, dtype=torch.int64, device=device) + end
    if documents is not None:
        is_square = not is_shifted and not kv_offset and queries == keys == documents.shape[1]
        if attention_mask is not None or not is_square:
            return None
        parts["documents"] = documents
        if not is_tracing(documents):
            parts["offsets"] = patterns.document_offsets(documents)
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, keys, kv_offset)
        is_real = padded[:, kv_offset : kv_offset + keys].bool()
        parts |= (padding := patterns.read_padding(is_real, end))
        if padding and queries > 1:
            diagonal = torch.arange(queries, device=device) + delta
            parts["empty"] = patterns.empty_rows(is_real, rule, diagonal)
    return rule, parts
