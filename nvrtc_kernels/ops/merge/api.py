"""`merge_attention`: calls the plan of the spec that its operands imply."""

from typing import Any

from nvrtc_kernels.ops.merge.spec import MergeAttentionSpec, merge_call
from nvrtc_kernels.plans.dispatch import Dispatcher

_dispatcher = Dispatcher(MergeAttentionSpec)


def merge_attention(
    o1: Any, stats1: Any, o2: Any, stats2: Any, *, out: Any = None, stream: Any = None
) -> Any:
    """Returns (o, stats) over the keys of both parts, which are results of attention.

    Each part is weighted by exp(its stats - the merged stats). Two empty parts give 0 and -inf.
    `out` is (o, stats), and may be one of the parts.
    """
    return _dispatcher.call(merge_call(o1, stats1, o2, stats2, out), None, stream)
