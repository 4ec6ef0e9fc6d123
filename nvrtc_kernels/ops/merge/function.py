"""`merge_attention`: calls the plan of the spec that its operands imply."""

from collections.abc import Iterator
from typing import Any

from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.merge.spec import MergeAttentionSpec, read_extents, sort_arguments
from nvrtc_kernels.plans.dispatch import Dispatcher


def merge_attention(
    o1: Any, stats1: Any, o2: Any, stats2: Any, *, out: Any = None, stream: Any = None
) -> Any:
    """Returns (o, stats) over the keys of both parts, which are results of attention.

    Each part is weighted by exp(its stats - the merged stats). Two empty parts give 0 and -inf.
    `out` is (o, stats), and may be one of the parts.
    """
    return _dispatcher.call(sort_arguments(o1, stats1, o2, stats2, out), {}, None, None, stream)


def _implied_specs(tensors: Tensors, options: None) -> Iterator[MergeAttentionSpec]:
    extents = read_extents(tensors)
    yield MergeAttentionSpec(
        dtype=tensors["o1"].dtype, rows=extents["rows"], head_dim=extents["head_dim"]
    )


_dispatcher = Dispatcher(_implied_specs)
