"""A model of a GEMM's time, in microseconds. It prices all of a spec's kernels at once, in NumPy.

A launch takes as long as the slowest of three things: its busiest SM, L2 and memory. To that it
adds its start, and any split-K reduction. benchmarks/cost_model fits the constants.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.targets import Target, every_card, every_memory_rate
from nvrtc_kernels.ops.arch.sm90 import MMA_ROWS
from nvrtc_kernels.ops.gemm.kernel import GemmKernel, is_tall
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.gemm.shapes import Groups

Floats = NDArray[np.float64]

_SPLIT_WAVES = np.array([[0], [0.5], [1], [2]])  # that a split last wave may be made to fill
_SPECIAL_FUNCTION_RATE = 6.5e3  # elements that an SM takes through a GELU in a microsecond
_SM_LOAD_RATE = 8e4  # the most bytes that each SM was seen to get from L2 in a microsecond
_FREE_SHARERS = 2  # as measured, a multicast to this many blocks costs L2 as much as their loads


class Constants(NamedTuple):
    """Rates are in bytes, or elements, a microsecond."""

    round_trip: float = 0.937  # of a stage, from its release until it is full again
    crowding: float = 0.206  # how much longer MMAs take on all SMs, as power lowers the clock
    thin_steps: float = 0.149  # how much longer a step takes in a tile under 64 columns wide
    tile_start: float = 0.942
    epilogue_rate: float = 2.37e4
    direct_store_rate: float = 4.58e3
    narrow_epilogue: float = 0.393  # of a tile narrower than its kernel's, which TMA cannot store
    l2_rate: float = 1.27e5  # for each SM of the card
    far_misses: float = 0.977  # extra fetches of an operand whose readers lie far apart
    near_misses: float = 0.298  # and if they are neighbours, whose requests L2 mostly merges
    memory_share: float = 0.897  # of the datasheet's bandwidth
    uneven_memory: float = 0.262  # the delay for idle SMs, once some busy ones must share a TPC
    start: float = 1.51
    skinny_start: float = 0.903  # less, since its blocks move in while the last kernel runs
    cluster_start: float = 0.136  # for each block past the first
    reduce_start: float = 1.37
    reduce_rate: float = 1.44e6
    swap_ab_split: float = 0.705  # for each split, since that reduction has few threads


FITTED = Constants()


class Model:
    """Holds what does not depend on the shape, with an element for each kernel."""

    def __init__(self, kernels: Sequence[GemmKernel], target: Target) -> None:
        def each(value: Callable[[GemmKernel], Any]) -> Floats:
            return np.array([value(kernel) for kernel in kernels], float).T.copy()

        self._groups = kernels[0].operands.groups
        self._reduces = bool(kernels[0].operands.epilogue.reductions)
        self._rows, self._columns = each(lambda x: x.result_tile)
        self._down, self._across = each(lambda x: x.cluster)
        self._depth, self._in_flight = each(lambda x: (x.tile[2], (x.one_wave_stages or 2) - 1))
        self._accumulators = each(lambda x: prod(x.tile[:2]))
        self._a_size, self._b_size, self._out_size, self._partial_size = each(_sizes)
        self._step_bytes = each(lambda x: x.operand_tile_bytes)
        self._mma_step = each(lambda x: x.mma_microseconds(target))
        self._is_transposed = each(lambda x: x.operands.is_transposed) > 0
        self._is_swap_ab = each(lambda x: x.operands.swaps_at_launch)
        self._is_narrow = each(lambda x: x.tile != x.compiled.tile) * (1 - self._is_swap_ab)
        self._is_skinny = each(lambda x: x.operands.is_skinny) > 0
        self._is_thin = self._columns < MMA_ROWS
        self._stores_without_tma = each(lambda x: not x.stores_by_tma)
        self._can_go_along_n = each(lambda x: x.can_rasterize_along_n) > 0
        self._is_pingpong = each(lambda x: x.operands.pingpong)
        special = kernels[0].operands.epilogue.has_special_functions
        self._special_functions = special * self._rows * self._columns / _SPECIAL_FUNCTION_RATE
        self._joined = each(lambda x: x.joined)
        self._is_joined = self._joined > 1
        self._can_split = each(lambda x: x.can_split)
        card = self._card(kernels, target)
        self._sm_count, self._clusters, self._memory_rate, self._l2_bytes = card
        # A cluster that joins splits has no whole waves, since it splits every tile.
        self._wave = np.where(self._is_joined, np.inf, self._clusters)

    @staticmethod
    def _card(kernels: Sequence[GemmKernel], target: Target) -> tuple[Any, Floats, Any, Any]:
        clusters = np.array([each.sure_clusters(target) for each in kernels], float)
        return target.sm_count, clusters, target.memory_rate, target.l2_bytes

    def times(
        self, shape: ProblemShape, splits: Any = None, fit: Constants = FITTED
    ) -> tuple[Floats, Floats]:
        """For each kernel, down a column, its time with a few counts of splits, and those counts.

        `splits` fixes the count.
        """
        _, _, k, batch = shape
        k = ceil_div(k, batch) if self._groups is Groups.ALONG_K else k
        m = np.where(self._is_transposed, shape.n, shape.m)
        n = np.where(self._is_transposed, shape.m, shape.n)
        down, across = np.ceil(m / self._rows), np.ceil(n / self._columns)
        if self._groups is Groups.ALONG_M:
            # The groups share the rows. Each that has any wastes half a tile on average.
            batch = np.minimum(batch, shape.m)
            m = m / batch
            down = np.maximum(1, m / self._rows + 0.5)
            tiles = np.ceil(batch * np.maximum(1, m / (self._rows * self._down) + 0.5))
        else:
            tiles = batch * np.ceil(down / self._down)
        tiles, steps = tiles * np.ceil(across / self._across), np.ceil(k / self._depth)
        blocks = self._down * self._across

        # The last wave's tiles may be split along K.
        whole_waves, last_wave = np.divmod(tiles, self._wave)
        if splits is None:
            splits = _SPLIT_WAVES * self._can_split * self._clusters // np.maximum(last_wave, 1)
        splits = np.where(whole_waves, 1, splits) if self._reduces else splits
        splits = np.where(self._is_joined, self._joined, splits)
        split_steps = np.ceil(steps / np.maximum(splits, 1))
        splits = np.where(last_wave, np.ceil(steps / split_steps), 1)
        last_waves, is_split = np.ceil(last_wave * splits / self._clusters), splits > 1

        # The busiest SM: each step waits for its MMAs, or for a stage to be refilled.
        busiest_steps = whole_waves * steps + last_waves * split_steps
        busy = batch * down * across * steps / (busiest_steps * self._sm_count)
        mmas, refill = self._mma_step * (1 + fit.crowding * busy), fit.round_trip / self._in_flight
        step = slowest(mmas, refill) * (1 + fit.thin_steps * self._is_thin)
        if self._groups is not Groups.NONE:  # the fitted L2 terms let their small tiles off lightly
            step = np.maximum(step, self._step_bytes / _SM_LOAD_RATE)
        results = np.minimum(self._rows, m) * np.minimum(self._columns, n)
        epilogue = self._accumulators / fit.epilogue_rate + self._is_narrow * fit.narrow_epilogue
        epilogue = epilogue + self._stores_without_tma * results / fit.direct_store_rate
        waves, pause = whole_waves + last_waves, fit.tile_start + epilogue + self._special_functions
        sm = busiest_steps * step + waves * pause
        if self._is_pingpong.any():  # half the threads pause twice as long, while the rest multiply
            tile = steps * step
            # Special functions wait for their unit, and so take no longer on half the threads.
            last = 2 * pause - self._special_functions
            in_turn = tile + last + (waves - 1) * np.maximum(tile, tile / 2 + pause)
            sm = np.where(self._is_pingpong, in_turn, sm)

        # L2: A is read by each column of tiles, and B by each row. Blocks that do not share a
        # multicast may each miss the same line.
        a_bytes, b_bytes = batch * k * m * self._a_size, batch * k * n * self._b_size
        along_n = self._can_go_along_n & is_tall(down, across)
        l2: Any = 0
        for size, readers, sharers, are_neighbours in (
            (a_bytes, across, self._across, along_n),
            (b_bytes, down, self._down, ~along_n & (blocks == 1)),
        ):
            reads = readers / np.maximum(sharers / _FREE_SHARERS, 1)
            misses = np.where(are_neighbours, fit.near_misses, fit.far_misses)
            misses = misses * ((sharers == 1) & (readers > 1))
            l2 = l2 + size * (reads / (fit.l2_rate * self._sm_count) + misses / self._memory_rate)

        # Memory: if L2 cannot keep the operands, each wave reads its own share of them again. A
        # skinny kernel streams the weights, so it reads them for each column of tiles.
        once = a_bytes * across**self._is_skinny + b_bytes
        by_waves = 2 * np.sqrt(a_bytes * b_bytes * tiles / (batch * self._clusters))
        # One answer for all kernels, so that `EveryCardModel` need try only two sizes of L2.
        read = np.maximum(once, by_waves * (once.min() > self._l2_bytes))
        memory = (read + batch * m * n * self._out_size) / (fit.memory_share * self._memory_rate)
        memory = memory * (1 + fit.uneven_memory * (busy > 0.5) * (1 - busy))

        partials = last_wave * blocks * results * self._partial_size
        each_split = partials / fit.reduce_rate + self._is_swap_ab * fit.swap_ab_split
        reduce = (is_split & ~self._is_joined) * (fit.reduce_start + splits * each_split)
        start = np.where(self._is_skinny, fit.skinny_start, fit.start)
        start = start + (blocks * self._joined - 1) * fit.cluster_start
        start = start * np.where(self._is_joined, last_waves, 1)  # such blocks take one tile each
        return start + slowest(sm, l2, memory) + reduce, splits


class EveryCardModel(Model):
    """Its times have three more axes in front: L2's size, the bandwidth and the SM count."""

    @staticmethod
    def _card(kernels: Sequence[GemmKernel], target: Target) -> tuple[Any, Floats, Any, Any]:
        cards = every_card(target)
        clusters = np.array([[[each.sure_clusters(x) for each in kernels]] for x in cards], float)
        either_size = [0, np.inf]  # L2 keeps the operands, or it does not
        l2_bytes, rates, sm_counts, _, _ = np.ix_(
            either_size, every_memory_rate(target), [x.sm_count for x in cards], [0], [0]
        )
        return sm_counts, clusters, rates, l2_bytes


def _sizes(kernel: GemmKernel) -> tuple[float, ...]:
    """The bytes for an element of A, B, the results and a partial result. A pair doubles some."""
    operands, (of_a, of_b) = kernel.operands, kernel.operands.tensor_counts
    partial = of_a * of_b * operands.epilogue.accumulator_dtype.size
    factors = of_a * operands.dtype_a.size, of_b * operands.b_size
    return *factors, sum(each.dtype.size for each in operands.epilogue.matrices), partial


def slowest(*times: Any) -> Floats:
    """A little more where two are close, since they never overlap perfectly."""
    time: Floats = np.sqrt(np.sqrt(sum(np.square(np.square(each)) for each in times)))
    return time
