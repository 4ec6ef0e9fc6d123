"""Carries the options that an operator declares through a PyTorch schema."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.options import Keywords, require_known_options
from nvrtc_kernels.interop.torch.schema import dtype_name

_SIMPLE = {
    "array": "Tensor?",
    "bool": "bool?",
    "int": "SymInt?",
    "float": "float?",
    "str": "str?",
    "dtype": "ScalarType?",
}
_COMPOUND = {
    "mask": {"tensor": "Tensor?", "text": "str?"},
    "seed": {"tensor": "Tensor?", "number": "SymInt?"},
    "dtypes": {"one": "str?", "each": "str?"},
    "window": {"left": "SymInt?", "right": "SymInt?"},
    "inputs": {"tensors": "Tensor[]", "numbers": "Scalar[]", "names": "str"},
}


class OptionSchema:
    def __init__(self, operator: str, keywords: Keywords, without: Collection[str] = ()) -> None:
        self._operator = operator
        self._kinds = {name: x.type for name, x in keywords.items() if name not in without}
        self.parameters: dict[str, str] = {}
        for name, kind in self._kinds.items():
            parts = {f"{name}_{part}": x for part, x in _COMPOUND.get(kind, {}).items()}
            self.parameters |= parts or {name: _SIMPLE[kind]}

    def values(self, options: Mapping[str, Any]) -> list[Any]:
        """All that the options hold. For a name that is unknown, that is the mapping itself."""
        if not options.keys() <= self._kinds.keys():
            return [options]
        values: list[Any] = []
        for value in options.values():
            is_dict = type(value) is dict
            values += value.values() if is_dict else value if type(value) is tuple else [value]
        return values

    def require_known(self, options: Mapping[str, Any]) -> None:
        require_known_options(self._operator, options, self._kinds)

    def flatten(self, options: Mapping[str, Any]) -> list[Any]:
        """A value for each of `parameters`. Dynamo traces this."""
        self.require_known(options)
        flat: list[Any] = []
        for name, kind in self._kinds.items():
            value = options.get(name)
            flat += _flatten(name, kind, value) if kind in _COMPOUND else [value]
        return flat

    def restore(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """The options that were given."""
        options = {}
        for name, kind in self._kinds.items():
            parts = [flat[f"{name}_{part}"] for part in _COMPOUND.get(kind, ())]
            if (value := _restore(kind, *parts) if parts else flat[name]) is not None:
                options[name] = value
        return options


def _flatten(name: str, kind: str, value: Any) -> list[Any]:
    if kind == "mask":
        return [None, value] if isinstance(value, str) else [value, None]
    if kind == "seed":  # as an int64
        is_number = isinstance(value, int)
        return [None, value - 2**64 * (value >= 2**63)] if is_number else [value, None]
    if kind == "dtypes":
        if isinstance(value, (tuple, list)):
            return [None, ",".join(["" if x is None else dtype_name(x) for x in value])]
        return [None if value is None else dtype_name(value), None]
    if kind == "window":
        if value is not None and (not isinstance(value, (tuple, list)) or len(value) != 2):
            raise SpecError(f"{name} is {value!r}. Give (left, right), with None for an open side.")
        return list(value or (None, None))
    given = value or {}
    for key in given:
        if not isinstance(key, str) or not key.isidentifier():
            raise SpecError(f"{name} has the key {key!r}. Use a name that Python would take.")
    tensors = {key: x for key, x in given.items() if isinstance(x, Tensor)}
    numbers = {key: x for key, x in given.items() if key not in tensors}
    return [list(tensors.values()), list(numbers.values()), " ".join([*tensors, *numbers])]


def _restore(kind: str, first: Any, second: Any, names: str = "") -> Any:
    if kind in ("mask", "seed"):
        return second if first is None else first
    if kind == "dtypes":
        return first if second is None else tuple(name or None for name in second.split(","))
    if kind == "window":
        return None if first is second is None else (first, second)
    return dict(zip(names.split(), [*first, *second], strict=True)) or None
