"""The attention kernels that one call launches: one, or under `batch_invariant` up to two."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nvrtc_kernels.core.program import tma_can_read
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.config import MOST_SPLITS, AttentionConfig
from nvrtc_kernels.ops.attention.fields import AttentionFields
from nvrtc_kernels.ops.attention.forward import direct, selection
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel
from nvrtc_kernels.ops.attention.forward.paths import Shape
from nvrtc_kernels.ops.attention.passes.split_kv import SplitRule
from nvrtc_kernels.ops.attention.problem import Problem
from nvrtc_kernels.ops.attention.tiling import Tiling, packed_heads

# Under `batch_invariant`. A second head of keys helps to keep the GPU busy, and FP8 is read
# sooner. Each doubles a split's length.
_LEAST_SPLIT_KEYS = 1024
_MOST_SPLITS, _MOST_SPLIT_ROWS = 16, 512  # the second bounds the scratch memory for a query
_SHORT_QUERIES = 2


class Launch(NamedTuple):
    kernel: AttentionKernel
    rule: SplitRule
    tiling: Tiling
    direct_splits: int  # of each sequence's keys, if the decode kernel runs with no planner


def plan_launches(
    spec: AttentionFields, config: AttentionConfig, problem: Problem, target: Target
) -> list[Launch]:
    hint = problem.options.get("max_len_q")
    queries = problem.seq_q if hint is None else min(problem.seq_q, hint)
    group = packed_heads(problem, spec.dropout)
    shape = Shape(problem.batch * problem.heads, queries, problem.seq_kv, group)
    # Neither is ever copied. A copy of a bias would be Sq x Skv.
    tensors = [problem.views[x] for x in "kv"] if problem.page_size else [problem.bias]
    is_aligned = all(x and tma_can_read(x) for x in tensors)
    choose = partial(selection.choose, spec, config, target, is_aligned)
    launch_of = partial(_launch, problem, target)
    if spec.batch_invariant:
        most_len_q = selection.most_decode_rows(spec, config, target) // group
        parts = _invariant(choose, shape, problem, most_len_q or _SHORT_QUERIES)
        return [launch_of(*each) for each in parts]
    if problem.packed and hint is None and queries <= problem.batch:
        shape = shape._replace(seq_q=1)  # as many tokens as sequences are likely to be one each
    rule = SplitRule(config.split_kv or MOST_SPLITS, likely_len_q=queries)
    launch = launch_of(choose(shape), rule)
    # The decode kernel leaves memory idle while a planner runs, so one that prefetches is faster.
    # But unsplit keys must give the same bits in a batch of any size.
    if launch.kernel.is_decode and not launch.direct_splits and rule.most_splits > 1:
        other = choose(shape, may_decode=False)
        launch = launch_of(other, rule) if other.prefetches_kv else launch
    return [launch]


def _launch(problem: Problem, target: Target, kernel: AttentionKernel, rule: SplitRule) -> Launch:
    operands, (rows, keys) = kernel.operands, kernel.tile
    has_dropout = operands.functors.has_dropout
    group = packed_heads(problem, has_dropout, rows) if operands.is_split_kv else 1
    tiling = Tiling(problem, rows, keys, group)
    return Launch(kernel, rule, tiling, direct.count_splits(kernel, tiling, rule, target))


def _invariant(
    choose: Callable[[Shape], AttentionKernel], shape: Shape, problem: Problem, most_len_q: int
) -> list[tuple[AttentionKernel, SplitRule]]:
    """A sequence's own lengths decide its kernel and its splits. Only short queries are split."""
    short = choose(shape._replace(seq_q=1))
    keys = _LEAST_SPLIT_KEYS * (1 + (problem.heads_k > 1)) * 2 // short.operands.stored.size
    splits = max(min(_MOST_SPLITS, _MOST_SPLIT_ROWS // max(problem.heads, 1)), 1)
    rule = SplitRule(splits, keys, most_len_q, chains=short.chains_splits)
    if shape.seq_q <= most_len_q:
        return [(short, rule)]
    unsplit = SplitRule(1, rule.own_keys, shape.seq_q, least_len_q=most_len_q + 1)
    return [(choose(shape), unsplit), (short, rule._replace(most_len_q=most_len_q))]
