"""`moe` and its gradient. Each calls the plan of the spec that its operands imply."""

from typing import Any, Unpack

from nvrtc_kernels.ops.moe.backward.options import BACKWARD, BackwardOptions, backward_call
from nvrtc_kernels.ops.moe.backward.spec import MoeBackwardSpec
from nvrtc_kernels.ops.moe.config import MoeBackwardConfig, MoeConfig
from nvrtc_kernels.ops.moe.options import MOE, MoeOptions, moe_call, operands
from nvrtc_kernels.ops.moe.spec import MoeSpec
from nvrtc_kernels.plans.dispatch import Dispatcher

_dispatcher, _backward_dispatcher = Dispatcher(MoeSpec), Dispatcher(MoeBackwardSpec)


@MOE.spell_out
def moe(
    x: Any,
    experts: Any,
    weights: Any,
    w_in: Any,
    w_out: Any,
    *,
    out: Any = None,
    config: MoeConfig | None = None,
    stream: Any = None,
    **options: Unpack[MoeOptions],
) -> Any:
    """A mixture of experts. With e = experts[t, r], row t of the result is the sum over r of

        weights[t, r] * (epilogue(x[t] @ w_in[e]) @ w_out[e] + out_bias[e])

    `x` is (T, H) in fp16 or bf16. `experts` is an integer (T, top), and `weights` a float one.
    An id outside 0..E-1 adds nothing. `w_in` is (E, H, I) or a pair of those, and `w_out` is
    (E, I, H), each in any layout or format that a GEMM's `b` may have. If `fused` is
    "concatenated" or "interleaved", `w_in` is one (E, H, 2 * I) that holds the pair.

    For a pair, `epilogue` defaults to "silu(acc0) * acc1". In it, `g` is the expert and `n` the
    column. With `return_preactivations`, the call also returns what `moe_backward` needs.
    """
    call = moe_call(operands(x, experts, weights, w_in, w_out), out, options)
    return _dispatcher.call(call, config, stream)


@BACKWARD.spell_out
def moe_backward(
    dy: Any,
    x: Any,
    experts: Any,
    weights: Any,
    w_in: Any,
    w_out: Any,
    preactivations: Any,
    *,
    out: Any = None,
    config: MoeBackwardConfig | None = None,
    stream: Any = None,
    **options: Unpack[BackwardOptions],
) -> Any:
    """Returns a tuple with a gradient for each name in `wrt`, and two for a `w_in` that is a pair.

    `dy` is the loss's gradient by the result of `moe`. Give that call's arguments again, and the
    pre-activations that it returned. `wrt` defaults to ("x", "weights", "w_in", "w_out"). It may
    also name "out_bias", and any float tensor in `inputs` that is bare or is indexed by `g` and
    `n`. The same call always gives the same bits.
    """
    arrays = operands(x, experts, weights, w_in, w_out)
    call = backward_call(dy, arrays, preactivations, out, options)
    return _backward_dispatcher.call(call, config, stream)
