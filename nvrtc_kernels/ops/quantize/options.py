"""The options of `quantize` and `dequantize`."""

from typing import Annotated, Any, TypedDict

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BF16, FP16, FP32
from nvrtc_kernels.core.formats import LAYOUTS, PER
from nvrtc_kernels.core.options import Constant, Keywords

WIDE = (FP16, BF16, FP32)


class QuantizeOptions(TypedDict, total=False):
    block: Annotated[
        tuple[int, int] | None, Constant(declare.value("str", "That shares a scale, as 1x32."))
    ]
    per: Annotated[str | None, Constant(declare.choice(list(PER), "Without a block."))]
    scale_dtype: Annotated[Any, Constant(declare.value("dtype", "fp32 or e8m0."))]
    layout: Annotated[str, Constant(declare.choice(LAYOUTS, "Of the scales.", "plain"))]


QUANTIZE = Keywords(QuantizeOptions)
