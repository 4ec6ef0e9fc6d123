"""The options of `moe_backward`, which are the layer's and `wrt`."""

from collections.abc import Mapping
from typing import Annotated, Any

from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.gradients import Wrt, given_gradients
from nvrtc_kernels.core.options import Arrays, Call, Keywords
from nvrtc_kernels.ops.moe.options import SAVED, W_IN, LayerOptions, with_bytes

WRT = Wrt("x,weights,w_in,w_out")
OPERANDS = ("x", "weights", "w_in", "w_out", "out_bias")  # that have gradients, beside the inputs


class BackwardOptions(LayerOptions, total=False):
    wrt: Annotated[tuple[str, ...] | str, WRT]


BACKWARD = Keywords(BackwardOptions)


def arrays_named(wrt: str, is_pair: bool) -> list[str]:
    """An operand comes before an input of the same name, which is then "inputs['x']"."""
    found: list[str] = []
    for name in wrt.split(","):
        is_whole = name in OPERANDS or not name.isidentifier()
        found += (
            W_IN if is_pair and name == W_IN[0] else [name if is_whole else argument_name(name)]
        )
    return found


def backward_call(
    dy: Any,
    arrays: Arrays,
    saved: Any,
    out: Any,
    options: Mapping[str, Any],
    wrt: str = WRT.default,
) -> Call:
    """`wrt` holds unless the options give another."""
    results = None
    if out is not None:
        names = arrays_named(WRT.parse(options.get("wrt", wrt)), W_IN[1] in arrays)
        results = given_gradients(out, names)
    return with_bytes(BACKWARD.call({"dy": dy, **arrays, SAVED: saved}, options, results))
