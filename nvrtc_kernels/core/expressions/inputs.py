"""What an expression's named inputs are: as a spec declares them, and as a call gives them."""

import keyword
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nvrtc_kernels.core.dtypes import BOOL, FP32, INT32, INT64, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_fp32

MOST_INPUTS = 16
MOST_AXES = 8
INDEXED = ":"

_NUMBERS = {"float": FP32, "int": INT32, "int64": INT64, "bool": BOOL}
_TENSOR = re.compile(r"([\w.]+)\[([\w:,]*)\]")

Declarations = tuple[tuple[str, str], ...]  # each name and its type's text, sorted
Given = tuple[tuple[str, str | None], ...]  # each name and a number's type, or None for an array


class InputType(NamedTuple):
    dtype: DType
    axes: tuple[str, ...] | None = None  # the coordinates it varies along; None for a number

    def __str__(self) -> str:
        if self.axes is None:
            return next(name for name, dtype in _NUMBERS.items() if dtype is self.dtype)
        return f"{self.dtype}[{','.join(self.axes)}]"


def argument_name(name: str) -> str:
    """Among a call's arrays or scalars."""
    return f"inputs[{name!r}]"


def parse_type(given: object, name: str, coordinates: tuple[str, ...]) -> InputType:
    text = "".join((given.__name__ if isinstance(given, type) else str(given)).lower().split())
    if text in _NUMBERS:
        return InputType(_NUMBERS[text])
    if tensor := _TENSOR.fullmatch(text):
        axes = tuple(filter(None, tensor[2].split(",")))
        is_indexed = set(axes) == {INDEXED} and len(axes) <= MOST_AXES
        if is_indexed or axes == tuple(each for each in coordinates if each in axes):
            return InputType(parse_dtype(tensor[1], f"The dtype of {argument_name(name)}"), axes)
    raise SpecError(
        f"{argument_name(name)} is declared as {given!r}. For a number, give one of "
        f"{', '.join(_NUMBERS)}. For a tensor, give its dtype and which of "
        f"{', '.join(coordinates)} it varies along, in order, as 'bf16[{coordinates[-1]}]'; or, if "
        f"it is indexed, a colon for each of up to {MOST_AXES} axes, as 'int32[:,:]'."
    )


def parse_declarations(given: Any, coordinates: tuple[str, ...]) -> Declarations:
    pairs = _named(dict(given) if _is_declarations(given) else given).items()
    return tuple(sorted((name, str(parse_type(each, name, coordinates))) for name, each in pairs))


def input_types(declared: Declarations, coordinates: tuple[str, ...]) -> dict[str, InputType]:
    return {name: parse_type(text, name, coordinates) for name, text in declared}


def sort_inputs(given: Any, arrays: dict[str, Any], scalars: dict[str, float]) -> Given:
    """Adds each input to a call's arrays or to its scalars."""
    kinds: list[tuple[str, str | None]] = []
    for name, value in _named(given).items():
        argument, kind = argument_name(name), None
        if isinstance(value, bool | np.bool_):
            scalars[argument], kind = bool(value), "bool"
        elif isinstance(value, int | np.integer):
            if not -(2**63) <= value < 2**63:
                raise SpecError(f"{argument} does not fit int64. Give a float.")
            scalars[argument], kind = int(value), "int" if -(2**31) <= value < 2**31 else "int64"
        elif isinstance(value, float | np.generic):
            scalars[argument], kind = parse_fp32(value, argument), "float"
        else:
            arrays[argument] = value
        kinds.append((name, kind))
    return tuple(kinds)


def identifier(name: str) -> str:
    """As Python reads it in an expression, where a micro sign is the Greek letter."""
    return unicodedata.normalize("NFKC", name)


def _is_declarations(given: Any) -> bool:
    return type(given) is tuple and all(type(x) is tuple and len(x) == 2 for x in given)


def _named(given: Any) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise SpecError(f"inputs is a {type(given).__name__}. Give a dict, by name.")
    if len(given) > MOST_INPUTS:
        raise SpecError(f"inputs has {len(given)} entries, and {MOST_INPUTS} is the limit.")
    for name in given:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise SpecError(
                f"inputs has the key {name!r}, which an expression cannot name. Use letters, "
                "digits and underscores, and no keyword of Python's."
            )
    return given
