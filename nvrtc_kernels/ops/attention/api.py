"""`attention` and `attention_varlen`: each calls the plan of the spec that its operands imply."""

from typing import Any, Unpack

from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.options import (
    ATTENTION,
    VARLEN,
    AttentionOptions,
    VarlenOptions,
    attention_call,
    varlen_call,
)
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.plans.dispatch import Dispatcher

dispatcher = Dispatcher(AttentionSpec)


@ATTENTION.spell_out
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    out: Any = None,
    config: AttentionConfig | None = None,
    stream: Any = None,
    **options: Unpack[AttentionOptions],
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
    page size, D), and `seq_len_kv` is required. For latent attention (MLA), `v` is a view of `k`'s
    first columns. With `batch_invariant`, a sequence's bits depend on nothing else in the batch.
    """
    return dispatcher.call(attention_call(q, k, v, out, options), config, stream)


@VARLEN.spell_out
def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    offsets_q: Any,
    offsets_kv: Any = None,
    *,
    out: Any = None,
    config: AttentionConfig | None = None,
    stream: Any = None,
    **options: Unpack[VarlenOptions],
) -> Any:
    """`attention` over sequences that lie end to end in operands of (tokens, H, D).

    The offsets are FlashAttention's `cu_seqlens`: int32 of (B + 1,), read on the device, with the
    token at which each sequence starts, then the end. `offsets_kv` defaults to `offsets_q`, and is
    left out with `page_table`. Queries outside the offsets are padded rows, and stats is (Hq,
    tokens). `max_len_q` only guides the choice of kernel, and `max_len_kv` is ignored.
    """
    call = varlen_call((q, k, v, offsets_q, offsets_kv), out, options)
    return dispatcher.call(call, config, stream)
