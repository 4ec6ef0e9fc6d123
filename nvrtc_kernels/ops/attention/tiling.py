"""How a problem's queries are cut into tiles."""

from math import gcd
from typing import NamedTuple

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.formats import PER_TENSOR
from nvrtc_kernels.ops.arch.sm90 import MMA_ROWS
from nvrtc_kernels.ops.attention.problem import Problem


def packed_heads(problem: Problem, has_dropout: bool, rows: int = MMA_ROWS) -> int:
    """How many heads can share a tile (packed GQA). They must share keys, values and scales."""
    if not problem.heads or has_dropout:  # dropout draws for rows that are 8 queries apart
        return 1
    grids = [problem.scales.get(name) for name in ("q", "out")]
    if any(grid and grid.format is PER_TENSOR and grid.view.strides[1] for grid in grids):
        return 1
    alike = gcd(problem.heads // problem.heads_k, problem.heads // problem.heads_v)
    return max(size for size in range(1, min(rows, MMA_ROWS) + 1) if alike % size == 0)


class Tiling(NamedTuple):
    problem: Problem
    rows: int
    keys: int
    group: int  # the heads that share a tile's rows

    @property
    def groups(self) -> int:
        return self.problem.heads // self.group

    @property
    def strip_queries(self) -> int:
        return min(self.rows, MMA_ROWS) // self.group

    @property
    def queries(self) -> int:
        return ceil_div(self.rows, MMA_ROWS) * self.strip_queries

    @property
    def box_queries(self) -> int:
        return min(self.strip_queries, self.problem.seq_q)

    @property
    def sequences(self) -> int:
        """Padding before and after varlen sequences counts as two more."""
        return self.problem.batch + 2 * self.problem.packed

    @property
    def most_tiles(self) -> int:
        """For one group, in the whole batch."""
        tiles = ceil_div(self.problem.seq_q, self.queries)
        return tiles + self.sequences - 1 if self.problem.packed else tiles * self.sequences
