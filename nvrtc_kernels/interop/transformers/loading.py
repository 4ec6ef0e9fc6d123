"""Loads models that have attention code of their own, which Transformers lets nobody replace."""

import sys
import warnings
from functools import wraps
from typing import Any

from transformers import PreTrainedModel


def admit_own_attention(implementation: str) -> None:
    """Transformers has no hook for loading, but every model first asks this method."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def choose_and_admit(model: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = choose(model, *arguments, **keywords)
        if chosen == implementation:
            _admit(type(model), implementation)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_admit


def _admit(model_type: Any, implementation: str) -> None:
    tables = [table for base in model_type.__mro__ for table in _class_tables(base.__module__)]
    for table in tables:
        table[implementation] = table["eager"]
    if tables or not model_type._can_set_attn_implementation():
        warnings.warn(
            f"{model_type.__name__} has attention layers that do not use Transformers' "
            f"AttentionInterface. Those run their own eager code, and not {implementation}.",
            RuntimeWarning,
            stacklevel=2,
        )


def _class_tables(module: str) -> list[dict[str, type]]:
    """Older models look up their attention class in a dict, by the implementation's name."""
    values = vars(sys.modules[module]).values()
    return [each for each in values if type(each) is dict and isinstance(each.get("eager"), type)]
