"""`quantize` and `dequantize`: each finds the spec that its operand implies, and calls its plan."""

from collections.abc import Iterator
from typing import Any

from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.quantize.spec import (
    DequantizeSpec,
    QuantizeSpec,
    extents_of,
    require_scaled,
    sort_arguments,
)
from nvrtc_kernels.plans.dispatch import Dispatcher


def quantize(
    x: Any,
    dtype: Any = "e4m3",
    *,
    block: tuple[int, int] | None = None,
    per: str | None = None,
    scale_dtype: Any = None,
    layout: str = "plain",
    out: Scaled | None = None,
    stream: Any = None,
) -> Scaled:
    """Returns `x` as e4m3 or e5m2 data, with scales that bring each largest magnitude into range.

    There is a scale for each `block` of the last two axes, or else one `per` "tensor" (the
    default), "matrix", "head", "row" or "column". Scales are e8m0 for blocks of 32, and otherwise
    fp32 unless `scale_dtype` says. Both parts of `out` are written.
    """
    arrays, formats = sort_arguments(x, out)
    options = (dtype, block, per, scale_dtype, layout, formats)
    result: Scaled = _quantizer.call(arrays, {}, options, None, stream)
    return result


def dequantize(scaled: Scaled, dtype: Any = None, *, out: Any = None, stream: Any = None) -> Any:
    """Returns data * scale, computed in fp32, in `dtype`, or else that of `out`, or else bf16."""
    arrays, formats = sort_arguments(require_scaled(scaled), out)
    return _dequantizer.call(arrays, {}, (dtype, formats), None, stream)


def _quantize_specs(tensors: Tensors, options: Any) -> Iterator[QuantizeSpec]:
    names = ("out_dtype", "block", "per", "scale_dtype", "layout")
    fields: dict[str, Any] = dict(zip(names, options, strict=False)) | extents_of(tensors["x"])
    yield QuantizeSpec(dtype=tensors["x"].dtype, **fields)


def _dequantize_specs(tensors: Tensors, options: Any) -> Iterator[DequantizeSpec]:
    x, dtype = tensors["x"], options[0]
    if dtype is None:
        dtype = tensors["out"].dtype if "out" in tensors else "bf16"
    yield DequantizeSpec(dtype=x.dtype, out_dtype=dtype, **extents_of(x))


_quantizer, _dequantizer = Dispatcher(_quantize_specs), Dispatcher(_dequantize_specs)
