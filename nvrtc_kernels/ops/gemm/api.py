"""`gemm` and `grouped_gemm`. Each calls the plan of the spec that its operands imply."""

from typing import Any, Unpack

from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.options import (
    LINEAR_WEIGHT,
    GemmOptions,
    GroupedGemmOptions,
    gemm_call,
    grouped_call,
)
from nvrtc_kernels.ops.gemm.spec import GemmSpec, GroupedGemmSpec
from nvrtc_kernels.plans.dispatch import Dispatcher

dispatcher, _grouped_dispatcher = Dispatcher(GemmSpec), Dispatcher(GroupedGemmSpec)

_BIAS = argument_name("bias")
_WITH_BIAS = [("epilogue", "acc + bias"), ("inputs", (("bias", None),))]
_LINEAR_OPTIONS = [
    [Options(x + y) for y in ([], [("precision", "tf32")])] for x in ([], _WITH_BIAS)
]


@GemmSpec._keywords.spell_out
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    out: Any = None,
    config: GemmConfig | None = None,
    stream: Any = None,
    **options: Unpack[GemmOptions],
) -> Any:
    """Returns epilogue(alpha * a @ b + beta * c).

    `a` is (..., M, K) and `b` is (..., K, N), with any strides, in fp64, fp32, fp16, bf16, int8 or
    FP8, which may be `Scaled`. Either may be a vector, as in `matmul`. Batch axes broadcast, and so
    does `c`, which may be `out` itself and is not read if `beta` is 0. `epilogue` is an expression
    in `acc`, the coordinates `g`, `m` and `n`, and the names of `inputs`.
    If `b` is a pair, it sees `acc0` and `acc1`. It may be a tuple, and then so are the result,
    `out` and `out_dtype`. `sum_n` and `max_n` reduce each row, and `sum_m` and `max_m` each column.

    The result has the dtype of `out`, or else `out_dtype`, or else the operands' (bf16 for FP8,
    int32 for int8). `precision="tf32"` rounds fp32 operands to that, and "fast" leaves FP8 sums in
    the tensor cores' narrower accumulator. With `batch_invariant`, a row's bits do not depend on M
    or on the other rows.
    """
    return dispatcher.call(gemm_call(a, b, c, out, options), config, stream)


@GroupedGemmSpec._keywords.spell_out
def grouped_gemm(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    out: Any = None,
    config: GemmConfig | None = None,
    stream: Any = None,
    **options: Unpack[GroupedGemmOptions],
) -> Any:
    """Multiplies the rows of `a` up to `offsets[g]`, and after the group before, by `b[g]`.

    `a` is (T, K), `b` is (G, K, N) or a pair of those, and `offsets` is int32 (G,), read on the
    device. Rows past the last offset are zero, whatever the epilogue.

    If `a` is (M, T) and `b` is (T, N), the offsets cut the summed axis, and the result is
    (G, M, N). That is the gradient of the first form's weights.

    The other arguments are as in `gemm`. K is never split, so `batch_invariant` always holds.
    """
    return _grouped_dispatcher.call(grouped_call(a, b, offsets, out, options), config, stream)


def linear_call(x: Any, weight: Any, bias: Any, in_tf32: bool, out: Any = None) -> Call:
    """x @ weight.T + bias. For the frameworks' drop-ins, which cannot spare the time for a view."""
    arrays = {"a": x, LINEAR_WEIGHT: weight}
    if bias is not None:
        arrays[_BIAS] = bias
    if out is not None:
        arrays["out"] = out
    return Call(arrays, {}, _LINEAR_OPTIONS[bias is not None][in_tf32])
