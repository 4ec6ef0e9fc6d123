"""`merge_attention` and its gradient: each calls the plan of the spec that its operands imply."""

from typing import Any

from nvrtc_kernels.ops.merge.backward import MergeAttentionBackwardSpec, backward_call
from nvrtc_kernels.ops.merge.spec import MergeAttentionSpec, merge_call
from nvrtc_kernels.plans.dispatch import Dispatcher

_dispatcher = Dispatcher(MergeAttentionSpec)
_backward_dispatcher = Dispatcher(MergeAttentionBackwardSpec)


def merge_attention(
    o1: Any, stats1: Any, o2: Any, stats2: Any, *, out: Any = None, stream: Any = None
) -> Any:
    """Returns (o, stats) over the keys of both parts, which are results of attention.

    Each part is weighted by exp(its stats - the merged stats). Two empty parts give 0 and -inf.
    `out` is (o, stats), and may be one of the parts.
    """
    return _dispatcher.call(merge_call(o1, stats1, o2, stats2, out), None, stream)


def merge_attention_backward(
    do: Any,
    o1: Any,
    stats1: Any,
    o2: Any,
    stats2: Any,
    *,
    dstats: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Returns the gradients of o1, stats1, o2 and stats2, given those of the merged o and stats."""
    call = backward_call(do, (o1, stats1, o2, stats2), dstats, out)
    return _backward_dispatcher.call(call, None, stream)
