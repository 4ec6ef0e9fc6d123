"""The errors that users see. Each names the operand or field, its value and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """The base of every error that this package raises."""


class SpecError(Error, ValueError):
    """A spec, config or operand is invalid."""


class UnsupportedError(Error):
    """The request is valid, but no kernel of ours serves it."""


class CompileError(Error):
    """NVRTC is unusable, or rejected a source. Holds its log and the offending source line."""

    def __init__(self, message: str, log: str = "", source_line: str = "") -> None:
        super().__init__(message)
        self.log = log
        self.source_line = source_line


class CacheMissError(Error):
    """A kernel is not in the cache, and compiling is switched off."""


class BundleError(Error):
    """A bundle is missing or damaged, or is no bundle."""


class DeviceError(Error):
    """There is no usable GPU, or the driver reported a failure."""


class NoDeviceError(DeviceError):
    """There is no usable GPU."""


def shown(given: object) -> str:
    try:
        return repr(given)
    except ValueError:  # Python refuses to print a number of thousands of digits
        return "a number too long to print"


def suggest(given: object, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, then all of them."""
    names = list(known)
    text = given if isinstance(given, str) else shown(given)
    nearest = get_close_matches(text[:100].lower(), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Use one of: {', '.join(names)}."
