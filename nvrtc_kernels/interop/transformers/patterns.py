"""Recognises Transformers' usual masks, and restates them as attention's own options."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

# Transformers composes a mask from closures. Those that one function makes share their code.
_AND, _WINDOW, _BOTH_WAYS, _DOCUMENTS = (
    masking_utils.and_masks().__code__,
    masking_utils.sliding_window_overlay(1).__code__,
    masking_utils.sliding_window_bidirectional_overlay(1).__code__,
    masking_utils.packed_sequence_mask_function(None).__code__,
)


class Rule(NamedTuple):
    """The options of a mask that are not tensors."""

    causal: bool = False
    window: tuple[int, int | None] | None = None
    align: str = "top_left"


Tensors = dict[str, Tensor]


def read_function(function: Any) -> tuple[Rule, Tensor | None] | None:
    """Its rule, and each token's document if it has any. None if it is not one that we know."""
    if function is masking_utils.causal_mask_function:
        return Rule(causal=True), None
    if function is masking_utils.bidirectional_mask_function:
        return Rule(), None
    code = getattr(function, "__code__", None)
    if code not in (_AND, _WINDOW, _BOTH_WAYS, _DOCUMENTS):
        return None
    captured = function.__closure__[0].cell_contents
    if code is _DOCUMENTS:
        return Rule(), captured
    if code is not _AND:
        window = (captured - 1, None) if code is _WINDOW else (captured, captured)
        return (Rule(window=window), None) if type(captured) is int and captured > 0 else None
    parts = [part for part in map(read_function, captured) if part]
    windows = [rule.window for rule, _ in parts if rule.window]
    documents = [each for _, each in parts if each is not None]
    if len(parts) < len(captured) or len(windows) > 1 or len(documents) > 1:
        return None
    causal = any(rule.causal for rule, _ in parts)
    return Rule(causal, windows[0] if windows else None), documents[0] if documents else None


def read_padding(is_real: Tensor, end: Tensor | int | None) -> Tensors:
    """`is_real` has a row of keys for each sequence. If `end` is given, it must stay their length.

    Lengths can stand for it only if the real keys are all in one run. That is asked of the GPU
    for the whole model, but not in a graph, where the keys are masked one by one.
    """
    if is_tracing(is_real) or not is_real.numel():
        return {"keep": is_real[:, None, None]}
    if is_real.all():
        return {}
    places = torch.arange(is_real.shape[1], device=is_real.device)
    seen = is_real if end is None else is_real & (places < end)
    start = (seen.cumsum(1) == 0).sum(1)
    stop = start + seen.sum(1) if end is None else end
    is_a_run = seen == ((places >= start[:, None]) & (places < _column(stop)))
    if not is_a_run.all():
        return {"keep": is_real[:, None, None]}
    return {"start": start} if end is not None else {"start": start, "length": stop}


def empty_rows(is_real: Tensor, rule: Rule, diagonal: Tensor) -> Tensor:
    """The queries that see no key, such as left padding. `diagonal` has each one's own key."""
    keys = is_real.shape[1]
    left, right = rule.window or (None, None)
    right = 0 if rule.causal else right
    first = diagonal * 0 if left is None else diagonal - left
    end = diagonal * 0 + keys if right is None else diagonal + right + 1
    before = torch.nn.functional.pad(is_real.cumsum(1), (1, 0))
    return (before[:, end.clamp(0, keys)] <= before[:, first.clamp(0, keys)])[:, None, :, None]


def document_offsets(documents: Tensor) -> Tensor:
    """Where each document starts, counting through the whole batch."""
    starts = torch.nn.functional.pad(documents.diff() != 0, (1, 0), value=True)
    return starts.flatten().nonzero()[:, 0]


def _column(values: Tensor | int) -> Tensor | int:
    return values.reshape(-1, 1) if isinstance(values, Tensor) else values
