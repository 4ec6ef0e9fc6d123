"""An extent in a spec: a number, a range, or None for any."""

import operator
import re
from typing import Any

from nvrtc_kernels.core.errors import SpecError, shown

Extent = int | range | None

# TMA coordinates are int32, and the last tile may start or end past the edge.
MAX_EXTENT = 2**31 - 2**12

_TEXT = re.compile(r"\s*([0-9]{1,20})\s*(?:\.\.\s*([0-9]{1,20})\s*)?")


def parse_extent(given: Any, field: str, limit: int = MAX_EXTENT) -> Extent:
    """Validates an extent. Text is a manifest's form: "any", or "1..4096" with both ends in."""
    if given is None or (isinstance(given, str) and given.strip().lower() == "any"):
        return None
    if isinstance(given, str) and (text := _TEXT.fullmatch(given)):
        least, most = int(text[1]), int(text[2] or text[1])
    elif isinstance(given, range) and given.step == 1:
        least, most = given.start, given.stop - 1
    elif hasattr(given, "__index__") and not isinstance(given, bool):
        least = most = operator.index(given)
    else:
        raise SpecError(
            f"{field} is {shown(given)}. Give a whole number, a range with a step of 1, or None "
            "for any."
        )
    if least > most:
        raise SpecError(f"{field} is {shown(given)}, which is empty. Put the smaller end first.")
    if least < 0 or most > limit:
        raise SpecError(f"{field} is {shown(given)}. Keep it between 0 and {limit:,}.")
    return least if least == most else range(least, most + 1)


def format_extent(extent: Extent) -> int | str:
    """The form that `parse_extent` reads."""
    if isinstance(extent, range):
        return f"{extent.start}..{extent.stop - 1}"
    return "any" if extent is None else extent


def bounds(extent: Extent) -> tuple[int, int]:
    """The least and the most that an extent allows."""
    if isinstance(extent, range):
        return extent.start, extent.stop - 1
    return (0, MAX_EXTENT) if extent is None else (extent, extent)


def clamp(value: int, extent: Extent) -> int:
    """The number in the extent that is nearest to `value`."""
    least, most = bounds(extent)
    return max(least, min(value, most))


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
