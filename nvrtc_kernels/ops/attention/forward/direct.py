"""When the decode kernel runs alone, with no planner before it and no combine kernel after.

Every sequence then has the same number of blocks, whatever its length. That saves several
microseconds, but one long sequence among short ones would leave most of the GPU idle.
"""

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import MOST_BLOCKS
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.forward.decode import DecodeAttention
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel
from nvrtc_kernels.ops.attention.passes.split_kv import SplitRule
from nvrtc_kernels.ops.attention.tiling import Tiling

_LARGEST_CLUSTER, _LARGEST_IN_A_PARTITION = 8, 2
_HALF_BLOCKS_PER_SM = 3  # clusters are sure to fit at once, and leave the next kernel some room
_MOST_SEQUENCES = 512  # each block reads all the offsets before its own
# Of K and V, for one block: in a grid that the GPU holds at once, in a larger one, and in one too
# small to keep memory busy.
_MOST_BYTES, _MOST_QUEUED_BYTES, _MOST_LONE_BYTES = 2**22, 2**19, 2**18
_MOST_UNSPLIT_STEPS = 4  # a cluster costs about as much as three


def count_splits(kernel: AttentionKernel, tiling: Tiling, rule: SplitRule, target: Target) -> int:
    """Of each sequence's keys, or 0 if the call should be planned."""
    problem, units = tiling.problem, tiling.problem.batch * tiling.groups
    if not isinstance(kernel, DecodeAttention) or kernel.list_builder or not units:
        return 0
    if tiling.sequences > _MOST_SEQUENCES or tiling.groups > MOST_BLOCKS[1]:
        return 0
    if min(problem.seq_q, rule.likely_len_q) > tiling.queries:  # a block takes one tile at a time
        return 0
    if rule.is_invariant:
        return int(problem.seq_kv <= rule.own_keys)

    steps, splits = ceil_div(problem.seq_kv, tiling.keys), 1
    if kernel.has_clusters and steps > _MOST_UNSPLIT_STEPS:
        largest = _LARGEST_IN_A_PARTITION if target.is_partition else _LARGEST_CLUSTER
        most_blocks = _HALF_BLOCKS_PER_SM * target.sm_count // 2
        while 2 * splits <= min(largest, rule.most_splits, steps, most_blocks // units):
            splits *= 2

    # A block reads about a key's worth of values in a fixed time, so its rate is in proportion to
    # their size. In these units, memory's is about the number of SMs.
    size = kernel.operands.stored.size
    rate, rate_of_one = splits * units * size, splits * tiling.groups * size
    limit = _MOST_BYTES
    if splits * units > target.sm_count * kernel.blocks_per_sm:
        limit = _MOST_QUEUED_BYTES
    elif 4 * rate < 3 * target.sm_count:
        limit = _MOST_LONE_BYTES
    elif 3 * rate_of_one >= target.sm_count:  # however uneven they are, little is lost
        return splits
    return splits if steps * kernel.stage_bytes <= splits * limit else 0
