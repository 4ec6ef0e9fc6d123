"""For each operator that JAX can call, what sorts its arguments. They all come by name."""

from collections.abc import Callable
from typing import Any

from nvrtc_kernels.core.options import Call
from nvrtc_kernels.ops.attention import options as attention
from nvrtc_kernels.ops.attention.backward import options as attention_backward
from nvrtc_kernels.ops.gemm.options import gemm_call, grouped_call
from nvrtc_kernels.ops.moe import options as moe
from nvrtc_kernels.ops.moe.backward import options as moe_backward
from nvrtc_kernels.ops.quantize.options import dequantize_call
from nvrtc_kernels.ops.weights import calls as weights


def _attention(q: Any, k: Any, v: Any, offsets: Any, **options: Any) -> Call:
    if offsets:
        return attention.varlen_call((q, k, v, *offsets), None, options)
    return attention.attention_call(q, k, v, None, options)


def _attention_backward(offsets: Any, **options: Any) -> Call:
    operands = tuple(map(options.pop, attention_backward.OPERANDS))
    return attention_backward.backward_call(operands, offsets, None, options)


def _layer(arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes the operands out of the arguments."""
    return moe.operands(*map(arguments.pop, ("x", "experts", "weights", "w_in", "w_out")))


CALLS: dict[str, Callable[..., Call]] = {
    "gemm": lambda a, b, c, **options: gemm_call(a, b, c, None, options),
    "grouped_gemm": lambda a, b, offsets, **options: grouped_call(a, b, offsets, None, options),
    "attention": _attention,
    "attention_backward": _attention_backward,
    "moe": lambda **rest: moe.moe_call(_layer(rest), None, rest),
    "moe_backward": lambda dy, saved, **rest: moe_backward.backward_call(
        dy, _layer(rest), saved, None, rest
    ),
    "dequantize": lambda operand, dtype: dequantize_call(operand, dtype, None),
    "dequantize_weights": lambda operand, dtype: weights.dequantize_call(operand, dtype, None),
}
