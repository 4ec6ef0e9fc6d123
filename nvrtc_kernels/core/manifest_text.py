"""Reads a manifest's TOML, within limits that keep the time and memory in step with its size."""

import re
import tomllib
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.spec import MANIFEST_FORMAT

MOST_BYTES = 32 * 2**20
_MOST_KEY_PARTS = 32  # tomllib's memory grows with their square

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{_MOST_KEY_PARTS}}}")


def parse_manifest(content: bytes) -> dict[str, Any]:
    if len(content) > MOST_BYTES:
        raise SpecError(f"It is over {MOST_BYTES >> 20} MiB. Use ranges, or split it.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SpecError("It is not UTF-8 text. Save it as UTF-8.") from None
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise SpecError(f"Line {line} has a key of over {_MOST_KEY_PARTS} parts, the limit.")
    try:
        document = tomllib.loads(text)
        _require_64_bits(document, "")
    except SpecError:
        raise
    except (ValueError, RecursionError) as error:
        raise SpecError(
            f'It is not valid TOML: {error}. Words and ranges take quotes, as in m = "1..4096".'
        ) from None
    if (version := document.get("format", MANIFEST_FORMAT)) != MANIFEST_FORMAT:
        remedy = "Upgrade" if isinstance(version, int) else "Give a whole number, without quotes"
        raise SpecError(
            f"format is {version!r}, and this release reads {MANIFEST_FORMAT}. {remedy}."
        )
    return document


def _require_64_bits(value: Any, key: str) -> None:
    """As TOML itself asks. Python cannot even print the longest numbers."""
    if isinstance(value, dict):
        for name, each in value.items():
            _require_64_bits(each, name)
    elif isinstance(value, list):
        for each in value:
            _require_64_bits(each, key)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise SpecError(f"{key} is a number of {value.bit_length():,} bits. Keep it within 64.")
