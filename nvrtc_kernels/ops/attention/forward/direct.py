"""When the decode kernel runs alone, with no planner before it and no combine kernel after.

Every sequence then has the same number of blocks, whatever its length. That saves about 5 us, but
one long sequence among short ones would leave most of the GPU idle.
"""

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import MOST_BLOCKS
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.forward.decode import DecodeAttention
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel
from nvrtc_kernels.ops.attention.options import LENGTHS
from nvrtc_kernels.ops.attention.passes.split_kv import SplitRule
from nvrtc_kernels.ops.attention.tiling import Tiling

_LARGEST_CLUSTER, _LARGEST_IN_A_PARTITION = 8, 2
_LEAST_PAIRED_STEPS = 16
_MOST_SEQUENCES = 512  # each block reads all the offsets before its own
# Of K and V, for a block that the rest of the GPU may have to wait for, and for one of too few to
# keep memory busy.
_MOST_BYTES, _MOST_LONE_BYTES = 2**20, 2**18


def count_splits(kernel: AttentionKernel, tiling: Tiling, rule: SplitRule, target: Target) -> int:
    """Of each sequence's keys, or 0 if the call should be planned."""
    problem, units = tiling.problem, tiling.problem.batch * tiling.groups
    if not isinstance(kernel, DecodeAttention) or kernel.list_builder or not units:
        return 0
    if tiling.sequences > _MOST_SEQUENCES or tiling.groups > MOST_BLOCKS[1]:
        return 0
    if min(problem.seq_q, rule.likely_len_q) > tiling.queries:  # a block takes one tile at a time
        return 0
    largest = _LARGEST_IN_A_PARTITION if target.is_partition else _LARGEST_CLUSTER
    most = largest if kernel.has_clusters else 1
    resident = target.sm_count * kernel.blocks_per_sm
    if rule.is_invariant:  # a cluster gives the same bits as the combine kernel
        splits = int(max(min(ceil_div(problem.seq_kv, rule.own_keys), rule.most_splits), 1))
        return splits if splits == 1 or (splits <= most and splits * units <= resident) else 0

    steps = ceil_div(problem.seq_kv, tiling.keys)
    splits = _cluster_size(units, steps, min(most, steps, rule.most_splits), target)
    blocks, limit = splits * units, _MOST_BYTES
    is_even = not problem.packed and not any(name in problem.tensors for name in LENGTHS)
    if _are_too_few(blocks, target):
        limit = _MOST_LONE_BYTES
    elif is_even and blocks <= resident:
        return splits
    return splits if steps * kernel.stage_bytes <= splits * limit else 0


def _cluster_size(units: int, steps: int, most: int, target: Target) -> int:
    """The least power of two that keeps memory busy. Long work gains from pairs in any case."""
    size = 2 if most > 1 and steps >= _LEAST_PAIRED_STEPS and units <= target.sm_count else 1
    while 2 * size <= most and _are_too_few(size * units, target):
        size *= 2
    return size


def _are_too_few(blocks: int, target: Target) -> bool:
    return 4 * blocks < 3 * target.sm_count
