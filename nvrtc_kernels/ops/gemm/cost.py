"""What a family tells the heuristic about a kernel. Times are in microseconds.

Hopper's rates are fitted to timings of every kernel and split on random shapes, on an H100. A fit
is judged by what its choices lose to the best on shapes that it has not seen.
"""

from math import inf
from typing import NamedTuple

SPLIT_L2_SHARE = 0.73  # of L2's rate, since fewer requests are merged under split-K


class Traffic(NamedTuple):
    """How fast the whole card moves operands to the SMs. The defaults are an H100's."""

    l2_bytes: float = 1.38e7  # as the SMs see it: neighbours' requests for one line are merged
    memory_bytes: float = 2.83e6
    split_l2_share: float = SPLIT_L2_SHARE  # for clusters, which rely less on merged requests
    idle_memory: float = 0  # how much longer memory takes as the busy SMs fall to none
    uneven_memory: float = 0  # added to that past half of them, when some must share a TPC
    powered_bytes: float = inf  # that cost a microsecond, in lower clocks, if each SM loads them


class Costs(NamedTuple):
    mma_step: float = 0  # the MMAs of one step along K
    traffic: Traffic = Traffic()
    shortest_step: float = 0.18
    l2_loads: tuple[float, float] | None = None  # tiles of A and B a step counts for, if not all
    memory_factor: float = 1
    cluster_start: float = 0
    epilogue_factor: float = 1
    epilogue_extra: float = 0
    reduce_start: float = 1.3
    reduce_per_split: float = 0
