"""`torch.ops.nvrtc_kernels.quantize` and `dequantize`. They have no gradients."""

import operator
from typing import Any, Unpack

import torch
from torch import Tensor

from nvrtc_kernels.core.dtypes import FLOATS
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_supported_dtype
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.eager import is_plain_eager
from nvrtc_kernels.interop.torch.options import OptionSchema
from nvrtc_kernels.ops.quantize import api
from nvrtc_kernels.ops.quantize.options import QUANTIZE, QuantizeOptions
from nvrtc_kernels.ops.quantize.spec import QuantizeSpec
from nvrtc_kernels.ops.weights.packed import PackedWeights

_OPTIONS = OptionSchema("quantize", QUANTIZE)


def quantize(x: Tensor, dtype: Any = "e4m3", **options: Unpack[QuantizeOptions]) -> Scaled:
    """`nk.quantize` as an operator. It has no `out`."""
    schema.refuse_gradients("quantize", [x])
    if is_plain_eager(x):
        return api.quantize(x, dtype, **options)
    _OPTIONS.require_known(options)
    if isinstance(block := options.get("block"), (tuple, list)):  # which Dynamo may see as symbols
        options["block"] = tuple([operator.index(side) for side in block])
    fields = _settled(x.dtype, dtype, tuple(options.items()))
    data, scale = _quantize(x, *fields)
    return Scaled(data, scale, options.get("block"), options.get("layout", "plain"))


def dequantize(scaled: Scaled | PackedWeights, dtype: Any = None) -> Tensor:
    """`nk.dequantize`, likewise."""
    if not isinstance(scaled, (Scaled, PackedWeights)):
        raise SpecError(f"scaled is a {type(scaled).__name__}. Give a Scaled, or PackedWeights.")
    data, flat = schema.flatten_scaled([scaled])
    schema.refuse_gradients("dequantize", [*data, *flat[0]])
    if is_plain_eager(*data, *flat[0]):
        return api.dequantize(scaled, dtype)
    return _dequantize(data, *flat, "bf16" if dtype is None else schema.dtype_name(dtype))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _settled(given: torch.dtype, dtype: Any, options: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values of `_FIELDS`, in their normal forms."""
    spec = QuantizeSpec(dtype=given, out_dtype=dtype, **dict(options))
    return tuple(getattr(spec, name) for name in _FIELDS)


def _allocate_scaled(x: Tensor, **fields: Any) -> tuple[Tensor, Tensor]:
    spec = QuantizeSpec._shared(dtype=x.dtype, **fields)
    scale_dtype, dtype = map(schema.torch_dtype, (spec.scale_dtype, spec.out_dtype))
    scale = x.new_empty(spec._scale_shape(tuple(x.shape)), dtype=scale_dtype)
    return torch.empty_like(x, dtype=dtype), scale


def _run_quantize(out: tuple[Tensor, Tensor], x: Tensor, out_dtype: str, **options: Any) -> None:
    api.quantize(x, out_dtype, out=Scaled(*out, options["block"], options["layout"]), **options)


def _allocate_wide(data: list[Tensor], dtype: str, **scaled: Any) -> Tensor:
    wide = schema.torch_dtype(parse_supported_dtype(dtype, "dtype", FLOATS))
    if not isinstance(weights := schema.restore_scaled(data, **scaled)[0], PackedWeights):
        return torch.empty_like(data[0], dtype=wide)
    if weights._transposed:
        return data[0].new_empty(weights.mT.shape, dtype=wide).mT
    return data[0].new_empty(weights.shape, dtype=wide)


def _run_dequantize(out: Tensor, data: list[Tensor], dtype: str, **scaled: Any) -> None:
    api.dequantize(schema.restore_scaled(data, **scaled)[0], out=out)


_FIELDS = {
    "out_dtype": "str",
    "block": "str?",
    "per": "str?",
    "scale_dtype": "str",
    "layout": "str",
}
_quantize = schema.define(
    "quantize", {"x": "Tensor"} | _FIELDS, "(Tensor, Tensor)", _run_quantize, _allocate_scaled
)
_dequantize = schema.define(
    "dequantize",
    {"data": "Tensor[]", **schema.SCALED, "dtype": "str"},
    "Tensor",
    _run_dequantize,
    _allocate_wide,
)
