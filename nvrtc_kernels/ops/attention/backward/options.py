"""The options of the backward calls, which are the forward call's and two more."""

from collections.abc import Mapping
from typing import Annotated, Any

from nvrtc_kernels.core.gradients import Wrt, given_gradients
from nvrtc_kernels.core.options import Array, Call, Keywords
from nvrtc_kernels.ops.attention.options import AttentionOptions, VarlenOptions, given_offsets

OPERANDS = ("do", "q", "k", "v", "o", "stats")
WRT = Wrt("q,k,v")


class BackwardOptions(AttentionOptions, total=False):
    dstats: Annotated[Any, Array()]
    wrt: Annotated[tuple[str, ...] | str, WRT]


class VarlenBackwardOptions(BackwardOptions, VarlenOptions, total=False):
    pass


BACKWARD, VARLEN_BACKWARD = Keywords(BackwardOptions), Keywords(VarlenBackwardOptions)


def backward_call(
    operands: tuple[Any, ...],
    offsets: tuple[Any, Any] | None,
    out: Any,
    options: Mapping[str, Any],
    wrt: str = WRT.default,
) -> Call:
    """`wrt` holds unless the options give another."""
    arrays = dict(zip(OPERANDS, operands, strict=True))
    results = None
    if out is not None:
        results = given_gradients(out, WRT.parse(options.get("wrt", wrt)).split(","))
    if offsets is None:
        return BACKWARD.call(arrays, options, results)
    return VARLEN_BACKWARD.call(arrays | given_offsets(*offsets), options, results)
