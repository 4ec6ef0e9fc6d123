"""The options of the backward calls, which are the forward call's and two more."""

from collections.abc import Mapping
from typing import Annotated, Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.errors import SpecError, shown
from nvrtc_kernels.core.options import Array, Arrays, Call, Constant, Keywords, Scalars
from nvrtc_kernels.ops.attention.options import AttentionOptions, VarlenOptions, given_offsets

OPERANDS = ("do", "q", "k", "v", "o", "stats")
USUAL_WRT = "q,k,v"


def parse_wrt(given: Any, field: str = "wrt") -> str:
    """As names joined by commas."""
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, tuple | list) or not all(isinstance(x, str) for x in names):
        raise SpecError(f"{field} is {shown(given)}. Give names, such as ('q', 'k', 'v').")
    names = [name.strip() for name in names]
    if not names or len(set(names)) < len(names) or any("," in name or not name for name in names):
        raise SpecError(f"{field} is {shown(given)}. Give at least one name, and each just once.")
    return ",".join(names)


def wrt_field() -> Any:
    return declare.value("str", "What to differentiate by.", USUAL_WRT, parse_wrt)


def gradient_name(name: str) -> str:
    """Among a call's arrays."""
    return f"grad_{name}"


class _Wrt(Constant):
    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> str:
        return parse_wrt(value, name)


class BackwardOptions(AttentionOptions, total=False):
    dstats: Annotated[Any, Array()]
    wrt: Annotated[tuple[str, ...] | str, _Wrt(wrt_field())]


class VarlenBackwardOptions(BackwardOptions, VarlenOptions, total=False):
    pass


BACKWARD, VARLEN_BACKWARD = Keywords(BackwardOptions), Keywords(VarlenBackwardOptions)


def backward_call(
    operands: tuple[Any, ...],
    offsets: tuple[Any, Any] | None,
    out: Any,
    options: Mapping[str, Any],
    wrt: str = USUAL_WRT,
) -> Call:
    """`wrt` holds unless the options give another."""
    arrays = dict(zip(OPERANDS, operands, strict=True))
    results = None if out is None else _given_results(out, parse_wrt(options.get("wrt", wrt)))
    if offsets is None:
        return BACKWARD.call(arrays, options, results)
    return VARLEN_BACKWARD.call(arrays | given_offsets(*offsets), options, results)


def _given_results(out: Any, wrt: str) -> Arrays:
    names, given = wrt.split(","), out if isinstance(out, tuple | list) else (out,)
    if len(given) != len(names):
        raise SpecError(
            f"out holds {len(given)}, but the call returns {len(names)}. Give an array, or None, "
            f"for each of {', '.join(names)}."
        )
    return {gradient_name(name): x for name, x in zip(names, given, strict=True) if x is not None}
