"""The masks that a model is given."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionMaskInterface

_boolean_mask = AttentionMaskInterface()["sdpa"]


class LazyMask(Tensor):  # type: ignore[misc]
    """Eager attention's additive mask, whose values are made only if the model uses them.

    Most models hand it straight to us, and we read `keep` instead: a boolean mask, or one with no
    axes where the mask is plainly causal. That takes no memory, however long the sequence is.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, keep: Tensor, shape: Any, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=keep.device)

    def __init__(self, keep: Tensor, shape: Any, dtype: torch.dtype) -> None:
        self.keep = keep
        self.dense: Tensor | None = None  # once this is made, the model may have changed it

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
        return ["keep" if self.dense is None else "dense"], self.dtype

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, dtype: Any, shape: Any, strides: Any) -> Self:
        mask = cls(next(iter(inner.values())), shape, dtype)
        mask.dense = inner.get("dense")
        return mask

    def _materialize(self) -> Tensor:
        if self.dense is None:
            keep = self.keep
            if is_plainly_causal(self):
                keep = keep.expand(self.shape[2:]).tril()
            hidden = keep.new_full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype)
            self.dense = hidden.masked_fill_(keep, 0)
        return self.dense


# These are no properties, because torch.compile would not trace those.
def is_plainly_causal(mask: LazyMask) -> bool:
    """A lone query is the last, and sees every key. Longer ones start at the first key."""
    return bool(mask.keep.dim() == 0 and mask.shape[2] > 1)


def empty_rows(mask: LazyMask) -> Tensor | None:
    """The queries that see no key, such as left padding, if `keep` can have any."""
    if mask.dense is not None or mask.keep.dim() == 0 or mask.shape[2] == 1:
        return None
    return ~mask.keep.any(-1, keepdim=True)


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
    if keep is None:
        keep = torch.ones((), dtype=torch.bool, device=device)
    return LazyMask(keep, (batch_size, 1, q_length, kv_length), dtype)
