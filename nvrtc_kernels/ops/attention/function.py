"""`attention` and `attention_varlen`: each calls the plan of the spec that its operands imply."""

from collections.abc import Iterator, Mapping
from typing import Any

from nvrtc_kernels.core.expressions.binding import implied_declarations
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.attention.arguments import Options, Packing, sort_arguments
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.modifiers import COORDINATES, PER_HEAD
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
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score: str | None = None,
    mask: Any = None,
    inputs: Mapping[str, Any] | None = None,
    page_table: Any = None,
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

    Each score is capped by `softcap`, goes through the expression `score`, and gets the bias and
    the ALiBi term. `mask` is an expression or a boolean tensor, true to keep. Both expressions may
    read `inputs`. `sinks` has a logit for each head, which takes weight and has no value.

    With `page_table`, int32 of (B, pages for each sequence), `k` and `v` are pools of (pages, H,
    page size, D), and `seq_len_kv` is required.
    """
    arrays, scalars, options = sort_arguments(
        *(q, k, v, scale, causal, align, window, seq_len_q, seq_len_kv, start_kv, bias),
        *(softcap, alibi_slopes, sinks, score, mask, inputs, page_table),
        *(precision, return_stats, return_amax, out, out_dtype),
    )
    return _dispatcher.call(arrays, scalars, options, config, stream)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    offsets_q: Any,
    offsets_kv: Any = None,
    *,
    max_len_q: int | None = None,
    max_len_kv: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    align: str | None = None,
    window: tuple[int | None, int | None] | None = None,
    seq_len_q: Any = None,
    seq_len_kv: Any = None,
    start_kv: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score: str | None = None,
    mask: Any = None,
    inputs: Mapping[str, Any] | None = None,
    page_table: Any = None,
    precision: str = "accurate",
    return_stats: bool = False,
    return_amax: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    config: AttentionConfig | None = None,
    stream: Any = None,
) -> Any:
    """`attention` over sequences that lie end to end in operands of (tokens, H, D).

    The offsets are int32 of (B + 1,), read on the device: the token at which each sequence starts,
    then the end. `offsets_kv` defaults to `offsets_q`, and is left out with `page_table`. Queries
    outside the offsets are padded rows, and stats is (Hq, tokens). The `max_len`s only guide the
    choice of kernel.
    """
    arrays, scalars, options = sort_arguments(
        *(q, k, v, scale, causal, align, window, seq_len_q, seq_len_kv, start_kv, bias),
        *(softcap, alibi_slopes, sinks, score, mask, inputs, page_table),
        *(precision, return_stats, return_amax, out, out_dtype),
        Packing(offsets_q, offsets_kv, max_len_q, max_len_kv),
    )
    return _dispatcher.call(arrays, scalars, options, config, stream)


def implied_specs(tensors: Tensors, options: Options) -> Iterator[AttentionSpec]:
    out_dtype = options.out_dtype
    if out_dtype is None and "out" in tensors:
        out_dtype = tensors["out"].dtype
    problem, written = read_problem(tensors), {"score": options.score, "mask": options.mask}
    texts = [read_text(text, field) for field, text in written.items() if text is not None]
    shape = problem.score_shape
    for inputs in implied_declarations(texts, options.inputs, tensors, shape, COORDINATES):
        yield AttentionSpec(
            **vars(problem),
            **{name: tensors[name].dtype for name in ("bias", *PER_HEAD) if name in tensors},  # type: ignore[arg-type]
            out_dtype=out_dtype,
            mx=read_scales(tensors, options.formats).mx,
            precision=options.precision,
            causal=options.causal,
            window=options.window,
            softcap=options.softcap,
            score=options.score,
            mask=options.mask,
            mask_tensor="mask" in tensors,
            inputs=inputs,
        )


_dispatcher = Dispatcher(implied_specs)
