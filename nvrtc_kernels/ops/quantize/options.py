"""The options of `quantize` and `dequantize`."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.formats import LAYOUTS, PER
from nvrtc_kernels.core.options import Call, Constant, Keywords, Options
from nvrtc_kernels.core.scaled import Scaled


class QuantizeOptions(TypedDict, total=False):
    block: Annotated[Any, Constant(declare.value("str", "That shares a scale, as 1x32."))]
    per: Annotated[str | None, Constant(declare.choice(list(PER), "Without a block."))]
    scale_dtype: Annotated[Any, Constant(declare.value("dtype", "fp32 or e8m0."))]
    layout: Annotated[str, Constant(declare.choice(LAYOUTS, "Of the scales.", "plain"))]


QUANTIZE = Keywords(QuantizeOptions)


def quantize_call(x: Any, dtype: Any, out: Any, options: Mapping[str, Any]) -> Call:
    arrays, scalars, keys = QUANTIZE.call({"x": x}, options, None if out is None else {"out": out})
    return Call(arrays, scalars, Options([*keys, ("dtype", dtype)]))


def dequantize_call(scaled: Any, dtype: Any, out: Any) -> Call:
    if not isinstance(scaled, Scaled):
        raise SpecError(
            f"scaled is a {type(scaled).__name__}. Give a Scaled(data, scale), or PackedWeights."
        )
    return quantize_call(scaled, dtype, out, {})
