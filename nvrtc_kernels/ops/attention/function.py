"""`attention`: finds the spec that its operands imply, and calls that spec's plan."""

from collections.abc import Iterator
from typing import Any

from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.attention.arguments import Options, sort_arguments
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.operands import read_problem, read_scales
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.plans.dispatch import Dispatcher


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str | None = None,
    window: tuple[int | None, int | None] | None = None,
    seq_len_q: Any = None,
    seq_len_kv: Any = None,
    start_kv: Any = None,
    bias: Any = None,
    precision: str = "accurate",
    return_stats: bool = False,
    return_amax: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    config: AttentionConfig | None = None,
    stream: Any = None,
) -> Any:
    """Returns softmax(scale * q @ k.T + bias) @ v over each query's visible keys.

    `q` is (B, Hq, Sq, Dqk), `k` is (B, Hk, Skv, Dqk) and `v` is (B, Hv, Skv, Dv), with any strides,
    in fp16, bf16 or FP8, which may be `Scaled`. `causal` and `window=(left, right)` count from the
    diagonal that `align` names: "top_left" or "bottom_right". The lengths are device arrays, with
    a value for each entry. Results come in the order (o, stats, amax): each row's log-sum-exp, and
    the largest magnitude in o. `precision="fast"` leaves FP8 sums in the tensor cores' narrower
    accumulator.
    """
    arrays, scalars, options = sort_arguments(
        *(q, k, v, scale, causal, align, window, seq_len_q, seq_len_kv, start_kv, bias),
        *(precision, return_stats, return_amax, out, out_dtype),
    )
    return _dispatcher.call(arrays, scalars, options, config, stream)


def implied_specs(tensors: Tensors, options: Options) -> Iterator[AttentionSpec]:
    out_dtype = options.out_dtype
    if out_dtype is None and "out" in tensors:
        out_dtype = tensors["out"].dtype
    yield AttentionSpec(
        **vars(read_problem(tensors)),
        out_dtype=out_dtype,
        mx=read_scales(tensors, options.formats).mx,
        precision=options.precision,
        causal=options.causal,
        window=options.window,
        bias=tensors["bias"].dtype if "bias" in tensors else None,
    )


_dispatcher = Dispatcher(implied_specs)
