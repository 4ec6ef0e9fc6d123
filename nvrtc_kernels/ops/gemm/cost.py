"""A model of a GEMM's time, in microseconds. It prices all of a spec's kernels at once, in NumPy.

A launch takes as long as the slowest of three things: its busiest SM, L2 and memory. To that it
adds its start, and any split-K reduction. benchmarks/cost_model fits the constants.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.problem import ProblemShape

Floats = NDArray[np.float64]

_SPLIT_WAVES = np.array([[0], [0.5], [1], [2]])  # that a split last wave may be made to fill


class Constants(NamedTuple):
    """Rates are in bytes, or elements, a microsecond."""

    round_trip: float = 0.918  # of a stage, from its release until it is full again
    crowding: float = 0.233  # how much longer MMAs take on all SMs, as power lowers the clock
    tile_start: float = 0.996
    epilogue_rate: float = 1.86e4
    narrow_epilogue: float = 0.552  # of a tile narrower than its kernel's, which TMA cannot store
    l2_rate: float = 1.51e5  # for each SM of the card
    repeated_misses: float = 1.97  # of a tile that is not multicast, among all blocks that read it
    split_l2: float = 0.259  # more load, as blocks at other depths of K share fewer lines
    memory_share: float = 0.868  # of the datasheet's bandwidth
    idle_memory: float = 0.824  # how much longer memory takes as the busy SMs fall to none
    start: float = 1.26
    cluster_start: float = 0.203  # for each block past the first
    reduce_start: float = 1.18
    reduce_rate: float = 1.86e6
    swap_ab_split: float = 1.11  # for each split, since that reduction has few threads


FITTED = Constants()


class Model:
    """Holds what does not depend on the shape, with an element for each kernel."""

    def __init__(self, kernels: Sequence[GemmKernel], target: Target) -> None:
        def each(value: Callable[[GemmKernel], Any]) -> Floats:
            return np.array([value(kernel) for kernel in kernels], float).T.copy()

        self._target, self._is_grouped = target, kernels[0].operands.grouped
        self._rows, self._columns = each(lambda x: x.result_tile)
        self._down, self._across = each(lambda x: x.cluster)
        self._depth, self._stages = each(lambda x: (x.tile[2], x.one_wave_stages or 2))
        self._accumulators = each(lambda x: prod(x.tile[:2]))
        self._a_size, self._b_size, self._out_size, self._partial_size = each(_sizes)
        self._clusters = each(lambda x: x.sure_clusters(target))
        self._mma_step = each(lambda x: x.mma_microseconds(target))
        self._is_transposed = each(lambda x: x.operands.is_transposed) > 0
        self._is_swap_ab = each(lambda x: x.operands.swaps_at_launch)
        self._is_narrow = each(lambda x: x.tile != x.compiled.tile) * (1 - self._is_swap_ab)
        self._streams_a = each(lambda x: x.operands.is_skinny and not x.operands.converts)
        self._can_split = each(lambda x: x.can_split)

    def times(
        self, shape: ProblemShape, splits: Any = None, fit: Constants = FITTED
    ) -> tuple[Floats, Floats]:
        """For each kernel, down a column, its time with a few counts of splits, and those counts.

        `splits` fixes the count.
        """
        target, (_, _, k, batch) = self._target, shape
        m = np.where(self._is_transposed, shape.n, shape.m)
        n = np.where(self._is_transposed, shape.m, shape.n)
        down, across = np.ceil(m / self._rows), np.ceil(n / self._columns)
        if self._is_grouped:  # the groups share the rows, and each wastes half a tile on average
            m = m / batch
            down = np.maximum(1, m / self._rows + 0.5)
            tiles = np.ceil(batch * np.maximum(1, down / self._down))
        else:
            tiles = batch * np.ceil(down / self._down)
        tiles, steps = tiles * np.ceil(across / self._across), np.ceil(k / self._depth)
        blocks = self._down * self._across

        # The last wave's tiles may be split along K.
        whole_waves, last_wave = np.divmod(tiles, self._clusters)
        if splits is None:
            splits = _SPLIT_WAVES * self._can_split * self._clusters // np.maximum(last_wave, 1)
        split_steps = np.ceil(steps / np.maximum(splits, 1))
        splits = np.where(last_wave, np.ceil(steps / split_steps), 1)
        last_waves, is_split = np.ceil(last_wave * splits / self._clusters), splits > 1

        # The busiest SM: each step waits for its MMAs, or for a stage to be refilled.
        busiest_steps = whole_waves * steps + last_waves * split_steps
        busy = batch * down * across * steps / (busiest_steps * target.sm_count)
        step = slowest(
            self._mma_step * (1 + fit.crowding * busy), fit.round_trip / (self._stages - 1)
        )
        epilogue = self._accumulators / fit.epilogue_rate + self._is_narrow * fit.narrow_epilogue
        sm = busiest_steps * step + (whole_waves + last_waves) * (fit.tile_start + epilogue)

        # L2: A is read by each column of tiles, and B by each row.
        a_bytes, b_bytes = batch * k * m * self._a_size, batch * k * n * self._b_size
        loaded = a_bytes * _reads(across, self._across, fit) + b_bytes * _reads(
            down, self._down, fit
        )
        split_share = is_split * last_wave / tiles
        l2 = loaded * (1 + fit.split_l2 * split_share) / (fit.l2_rate * target.sm_count)

        # Memory: if L2 cannot keep the operands, each wave reads its own share of them again. A
        # skinny kernel streams the weights, so it reads them for each column of tiles.
        once = a_bytes * across**self._streams_a + b_bytes
        by_waves = 2 * np.sqrt(a_bytes * b_bytes * tiles / (batch * self._clusters))
        read = np.maximum(once, by_waves * (once > target.l2_bytes))
        memory = (read + batch * m * n * self._out_size) / (fit.memory_share * target.memory_rate)
        memory = memory * (1 + fit.idle_memory * (1 - busy) ** 2)

        results = np.minimum(self._rows, m) * np.minimum(self._columns, n)
        partials = last_wave * blocks * results * self._partial_size
        each_split = partials / fit.reduce_rate + self._is_swap_ab * fit.swap_ab_split
        reduce = is_split * (fit.reduce_start + splits * each_split)
        start = fit.start + (blocks - 1) * fit.cluster_start
        return start + slowest(sm, l2, memory) + reduce, splits


def _reads(readers: Floats, sharers: Floats, fit: Constants) -> Floats:
    """How many times an operand loads L2. `sharers` of its readers lie in one cluster."""
    reads: Floats = readers + fit.repeated_misses * ((sharers == 1) & (readers > 1))
    return reads


def _sizes(kernel: GemmKernel) -> tuple[int, ...]:
    """The bytes for an element of A, B, the result and a partial result. A pair doubles some."""
    operands, (of_a, of_b) = kernel.operands, kernel.operands.tensor_counts
    partial = of_a * of_b * operands.epilogue.accumulator_dtype.size
    factors = of_a * operands.dtype_a.size, of_b * operands.dtype_b.size
    return *factors, operands.out_dtype.size, partial


def slowest(*times: Any) -> Floats:
    """A little more where two are close, since they never overlap perfectly."""
    time: Floats = np.sqrt(np.sqrt(sum(np.square(np.square(each)) for each in times)))
    return time
