"""Sorts the arguments of `pack_weights`, `quantize_weights` and `dequantize`."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from nvrtc_kernels.core.dtypes import FLOATS
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_choice, parse_count, parse_fp32, parse_supported_dtype
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS, WeightFormat
from nvrtc_kernels.ops.weights import checkpoint
from nvrtc_kernels.ops.weights.packed import PackedWeights, Packing, Wrapper, require_packed
from nvrtc_kernels.ops.weights.scheme import Scheme
from nvrtc_kernels.runtime.arrays import inspection


def parse_format(name: object) -> WeightFormat:
    return WEIGHT_FORMATS[parse_choice(name, "format", list(WEIGHT_FORMATS))]


def default_group(sizes: Sequence[int], k: int) -> int:
    return next((size for size in sizes if k % size == 0), sizes[-1])


def pack_call(name: object, given: Mapping[str, Any], out: Any, stream: Any = None) -> Call:
    arrays = {part: x for part, x in given.items() if x is not None or part in ("data", "scale")}
    scalars = {}
    if isinstance(arrays.get("global_scale"), Real):
        scalars["global_scale_number"] = parse_fp32(arrays.pop("global_scale"), "global_scale")
    wrapper = checkpoint.read_checkpoint(
        parse_format(name),
        inspection.describe(arrays),
        lambda: inspection.read_back("order", arrays["order"], stream),
        has_number=bool(scalars),
    )
    return Call(arrays | _result(out), scalars, Options([("weights", wrapper)]))


def quantize_call(w: Any, name: object, group: Any, out: Any, like: Scheme | None = None) -> Call:
    """A plan's scheme also says what the scales' dtype is, and whether there are zero points."""
    own, tensor = parse_format(name), inspection.describe({"w": w})["w"]
    dtype = parse_supported_dtype(tensor.dtype, "w", FLOATS)
    if tensor.rank < 2:
        raise SpecError(f"w has shape {tensor.shape}. Give (..., N, K), as a linear layer has.")
    *lead, n, k = tensor.shape
    if group is None:
        group = like.group_size if like else default_group(own.group_sizes, k)
    checkpoint.require_shape(own, n, k, group := parse_count(group, "group"))
    scale = dtype if own.is_integer else own.scale.dtypes[0]
    scheme = like or Scheme(own.name, group, scale.name, own.needs_zero, False)
    packing = Packing(scheme._replace(group_size=checkpoint.kept_group(own, group)), n, k)
    wrapper = Wrapper(packing, checkpoint.usual_origin(packing, tuple(lead), group))
    return Call({"w": w, **_result(out)}, {}, Options([("weights", wrapper)]))


def dequantize_call(weights: PackedWeights, dtype: Any, out: Any) -> Call:
    require_packed(weights, "weights")
    arrays = {"packed": weights._bytes} | ({} if out is None else {"out": out})
    keys = {"packing": weights._packing, "transposed": weights._transposed, "dtype": dtype}
    return Call(arrays, {}, Options(keys.items()))


def _result(out: Any) -> dict[str, Any]:
    if out is None:
        return {}
    require_packed(out, "out")
    return {"out": out._bytes}
