"""`pack_weights` and `quantize_weights`. Each calls the plan that its operands imply."""

from typing import Any, cast

from nvrtc_kernels.ops.weights import calls
from nvrtc_kernels.ops.weights.packed import PackedWeights
from nvrtc_kernels.ops.weights.spec import (
    DequantizeWeightsSpec,
    PackWeightsSpec,
    QuantizeWeightsSpec,
)
from nvrtc_kernels.plans.dispatch import Dispatcher

_packer, _quantizer = Dispatcher(PackWeightsSpec), Dispatcher(QuantizeWeightsSpec)
_dequantizer = Dispatcher(DequantizeWeightsSpec)


def pack_weights(
    format: str,
    data: Any,
    scale: Any,
    zero: Any = None,
    *,
    order: Any = None,
    global_scale: Any = None,
    stream: Any = None,
) -> PackedWeights:
    """Lays a checkpoint's tensors out for our GEMMs, as weights of (..., N, K).

    `format` is "gptq", "gptq_v2", "awq", "int4", "int8", "mxfp4" or "nvfp4", and the tensors are as
    that stores them. `order` is GPTQ's `g_idx`, and is read back to the host to be checked.
    `global_scale` multiplies NVFP4 weights. The result holds no reference to any of them.
    """
    given = {"data": data, "scale": scale, "zero": zero, "order": order}
    call = calls.pack_call(format, given | {"global_scale": global_scale}, None, stream)
    return cast(PackedWeights, _packer.call(call, None, stream))


def quantize_weights(
    w: Any, format: str, *, group: int | None = None, stream: Any = None
) -> PackedWeights:
    """Rounds weights of (..., N, K) to the nearest values of a format.

    `group` weights along K share a scale. For integers it is 32, 64, 128 or K, and by default the
    largest of those three numbers that divides K.
    """
    call = calls.quantize_call(w, format, group, None)
    return cast(PackedWeights, _quantizer.call(call, None, stream))


def dequantize_weights(weights: PackedWeights, dtype: Any, out: Any, stream: Any) -> Any:
    return _dequantizer.call(calls.dequantize_call(weights, dtype, out), None, stream)
