"""Validates the fields of specs and configs, and the scalars of calls."""

import operator
import re
from collections.abc import Sequence
from math import copysign, isinf
from typing import Any

import numpy as np

from nvrtc_kernels.core.dtypes import DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError, shown, suggest

PRECISIONS = ("accurate", "fast")

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?")
_MOST_BITS = 128  # enough for a seed
_FP32_MAX = float.fromhex("0x1.fffffep127")


class _NegativeZero(float):
    """A launch rewrites only the arguments that differ from the last, so this must not equal 0."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self

    def __ne__(self, other: object) -> bool:
        return other is not self


_NEGATIVE_ZERO = _NegativeZero(-0.0)


def settle(frozen: object, **values: object) -> None:
    """Stores normalised fields, so that equal meanings compare and hash equal."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def parse_choice(given: object, field: str, choices: Sequence[str]) -> str:
    choice = (shown(given) if isinstance(given, int) else str(given)).strip().lower()
    if choice not in choices:
        raise SpecError(f"{field} is {shown(given)}. {suggest(given, choices)}")
    return choice


def parse_flag(given: object, field: str) -> bool:
    if not isinstance(given, int | np.bool_) or given not in (0, 1):
        raise SpecError(f"{field} is {shown(given)}. Give True or False.")
    return bool(given)


def parse_supported_dtype(given: object, field: str, supported: Sequence[DType]) -> DType:
    dtype = parse_dtype(given, field)
    if dtype not in supported:
        names = " or ".join(each.name for each in supported)
        raise UnsupportedError(f"{field} is {dtype}, which has no kernel. Use {names}.")
    return dtype


def parse_size(given: str, field: str) -> int | None:
    """Bytes, from text such as "500MB" or "2 GiB". None stands for no limit."""
    text = given.strip().lower()
    if text == "none":
        return None
    if not (match := _SIZE.fullmatch(text)):
        raise SpecError(
            f"{field} is {shown(given)}. Give a size, such as 500MB or 1.5GiB, or none."
        )
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return int(float(match[1]) * unit)


def parse_count(given: Any, field: str, least: int = 1) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < least:
        raise SpecError(f"{field} is {shown(given)}. Give a whole number, {least} or more.")
    if (bits := operator.index(given).bit_length()) > _MOST_BITS:
        raise SpecError(f"{field} is a number of {bits:,} bits. Keep it within {_MOST_BITS}.")
    return operator.index(given)


def parse_counts(given: object, field: str, lengths: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(given, tuple | list) or len(given) not in lengths:
        raise SpecError(f"{field} is {shown(given)}. Give a tuple of {lengths[0]} whole numbers.")
    return tuple(parse_count(each, f"{field}[{i}]") for i, each in enumerate(given))


def parse_fp32(given: Any, field: str) -> float:
    """A host number that fits fp32. Device scalars are refused: reading one would block."""
    if type(given) is not float and (isinstance(given, str) or hasattr(given, "__dlpack__")):
        raise SpecError(f"{field} is a {type(given).__name__}. Give a Python number.")
    try:
        value = float(given)
    except (TypeError, ValueError, OverflowError):
        raise SpecError(f"{field} is {shown(given)}. Give a real number that fits fp32.") from None
    if abs(value) > _FP32_MAX and not isinf(value):
        raise SpecError(f"{field} is {shown(given)}. Give a real number that fits fp32.")
    return value if value or copysign(1, value) > 0 else _NEGATIVE_ZERO


def require_same(wanted: object, given: object, field: str) -> None:
    if given != wanted:
        raise SpecError(f"The call's {field} is {given}, but the spec's is {wanted}. Change one.")
