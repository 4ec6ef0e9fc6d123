"""`attention_backward` and `attention_varlen_backward`."""

from typing import Any, Unpack

from nvrtc_kernels.ops.attention.backward.config import AttentionBackwardConfig
from nvrtc_kernels.ops.attention.backward.options import (
    BACKWARD,
    VARLEN_BACKWARD,
    BackwardOptions,
    VarlenBackwardOptions,
    backward_call,
)
from nvrtc_kernels.ops.attention.backward.spec import AttentionBackwardSpec
from nvrtc_kernels.plans.dispatch import Dispatcher

dispatcher = Dispatcher(AttentionBackwardSpec)


@BACKWARD.spell_out
def attention_backward(
    do: Any,
    q: Any,
    k: Any,
    v: Any,
    o: Any,
    stats: Any,
    *,
    out: Any = None,
    config: AttentionBackwardConfig | None = None,
    stream: Any = None,
    **options: Unpack[BackwardOptions],
) -> Any:
    """Returns a tuple with a gradient for each name in `wrt`, which defaults to ("q", "k", "v").

    `o` and `stats` are the results of `attention`, and `do` and `dstats` are the loss's gradients
    by those. Give the options of the forward call again. `wrt` may also name "bias", "sinks",
    "alibi_slopes" and any float tensor in `inputs`. A gradient has its operand's shape and dtype.

    The same call always gives the same bits, except in the gradient of an indexed input.
    """
    call = backward_call((do, q, k, v, o, stats), None, out, options)
    return dispatcher.call(call, config, stream)


@VARLEN_BACKWARD.spell_out
def attention_varlen_backward(
    do: Any,
    q: Any,
    k: Any,
    v: Any,
    o: Any,
    stats: Any,
    offsets_q: Any,
    offsets_kv: Any = None,
    *,
    out: Any = None,
    config: AttentionBackwardConfig | None = None,
    stream: Any = None,
    **options: Unpack[VarlenBackwardOptions],
) -> Any:
    """`attention_backward`, for the results of `attention_varlen`."""
    call = backward_call((do, q, k, v, o, stats), (offsets_q, offsets_kv), out, options)
    return dispatcher.call(call, config, stream)
