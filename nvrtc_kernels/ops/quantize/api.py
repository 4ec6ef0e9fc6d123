"""`quantize` and `dequantize`: each finds the spec that its operand implies, and calls its plan."""

from typing import Any, Unpack, cast

from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.ops.quantize.options import QuantizeOptions, dequantize_call, quantize_call
from nvrtc_kernels.ops.quantize.spec import DequantizeSpec, QuantizeSpec
from nvrtc_kernels.ops.weights.api import dequantize_weights
from nvrtc_kernels.ops.weights.packed import PackedWeights
from nvrtc_kernels.plans.dispatch import Dispatcher

_quantizer, _dequantizer = Dispatcher(QuantizeSpec), Dispatcher(DequantizeSpec)


@QuantizeSpec._keywords.spell_out
def quantize(
    x: Any,
    dtype: Any = "e4m3",
    *,
    out: Scaled | None = None,
    stream: Any = None,
    **options: Unpack[QuantizeOptions],
) -> Scaled:
    """Returns `x` as e4m3 or e5m2 data, with scales that bring each largest magnitude into range.

    There is a scale for each `block` of the last two axes, or else one `per` "tensor" (the
    default), "matrix", "head", "row" or "column". Scales are e8m0 for blocks of 32, and otherwise
    fp32 unless `scale_dtype` says. Both parts of `out` are written.
    """
    return cast(Scaled, _quantizer.call(quantize_call(x, dtype, out, options), None, stream))


def dequantize(
    scaled: Scaled | PackedWeights, dtype: Any = None, *, out: Any = None, stream: Any = None
) -> Any:
    """Returns its values, computed in fp32, in `dtype`, or else that of `out`, or else bf16."""
    if isinstance(scaled, PackedWeights):
        return dequantize_weights(scaled, dtype, out, stream)
    return _dequantizer.call(dequantize_call(scaled, dtype, out), None, stream)
