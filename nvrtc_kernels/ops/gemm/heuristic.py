"""Picks a GEMM's kernel and its split of K, by a model of the machine.

A wave of tiles waits for the slowest of the SM, L2 and memory. Times are in microseconds.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.ops.gemm.cost import SPLIT_L2_SHARE
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.gemm.split_k import Split, split

# What one SM does in a microsecond.
_LOADED_BYTES = 2.2e5
_FINISHED_ACCUMULATORS = 1.5e4
_DIRECT_STORES = 6.8e3

_REDUCED_BYTES = 1.55e6  # by the whole card
_CROWDING = 0.35  # how much longer MMAs take when every SM runs them, since power lowers the clock
_ROUND_TRIP = 1.07  # of a stage, from its release until it is full again
_START = 2.0
_ROUNDING = 1 + 1e-9  # may lift a bound just past the time that it equals


class Choice(NamedTuple):
    microseconds: float
    kernel: GemmKernel
    splits: int


def rank(
    kernels: Sequence[GemmKernel], shape: ProblemShape, target: Target, splits: int | None
) -> list[Choice]:
    """Each compiled kernel at its best, the fastest first. `splits` is chosen if unset."""
    choices = (_Estimate(kernel, shape, target).at_best(target, splits) for kernel in kernels)
    best: dict[GemmKernel, Choice] = {}
    for each in sorted(choices, key=lambda x: x.microseconds):
        best.setdefault(each.kernel.compiled, each)
    return list(best.values())


def fastest(
    kernels: Sequence[GemmKernel], shape: ProblemShape, cards: Sequence[Target], splits: int | None
) -> list[Choice]:
    """The first of that ranking, for each card."""
    estimates = [_Estimate(kernel, shape, cards[0]) for kernel in kernels]
    return [_fastest(estimates, card, splits) for card in cards]


def _fastest(estimates: Sequence["_Estimate"], target: Target, splits: int | None) -> Choice:
    best, place = Choice(inf, estimates[0].kernel, 1), 0
    for least, i in sorted((x.lower_bound(target), i) for i, x in enumerate(estimates)):
        if least > best.microseconds * _ROUNDING:
            break
        choice = estimates[i].at_best(target, splits)
        if (choice.microseconds, i) < (best.microseconds, place):
            best, place = choice, i
    return best


class _Estimate:
    def __init__(self, kernel: GemmKernel, shape: ProblemShape, target: Target) -> None:
        self.kernel, operands, batch, k = kernel, kernel.operands, shape.batch, shape.k
        (tile_m, tile_n, depth), (rows, columns) = kernel.tile, kernel.result_tile
        m, n = operands.rows_and_columns(shape)
        grid = kernel.tile_grid(m, n)
        self._costs = costs = kernel.costs(shape, grid, target)
        self._tiles = batch * prod(grid)
        if operands.grouped:  # each group wastes half a cluster tile, on average
            m = ceil_div(m, max(batch, 1))
            down = max(batch, ceil_div(batch * (m + rows // 2), rows * kernel.cluster[0]))
            self._tiles = down * grid[1]
        self._steps, self._blocks = max(ceil_div(k, depth), 1), prod(kernel.cluster)
        self._start = _START + costs.cluster_start

        of_a, of_b = operands.tensor_counts
        a_size, b_size = of_a * operands.dtype_a.size, of_b * operands.dtype_b.size
        a_bytes, b_bytes = min(rows, m) * depth * a_size, min(columns, n) * depth * b_size
        self._powered_step = (a_bytes + b_bytes) / costs.traffic.powered_bytes
        self._load_step, self._one_wave_load_step = (
            _slowest(
                (a_bytes + b_bytes) / _LOADED_BYTES,
                _ROUND_TRIP / (stages - 1) if stages else 0,
                costs.shortest_step,
            )
            for stages in (kernel.stages, kernel.one_wave_stages)
        )
        a_loads, b_loads = costs.l2_loads or kernel.cluster
        self._l2_step = (a_bytes * a_loads + b_bytes * b_loads) / costs.traffic.l2_bytes
        if k * operands.dtype_a.size % (2 * ALIGNMENT) == ALIGNMENT:  # rows straddle L2's sectors
            self._l2_step *= 2
        moved = batch * (k * (m * a_size + n * b_size) + m * n * operands.out_dtype.size)
        self._memory_step = moved / costs.traffic.memory_bytes / max(self._tiles * self._steps, 1)
        self._memory_step *= costs.memory_factor
        results = min(rows, m) * min(columns, n)
        self._epilogue = tile_m * tile_n / _FINISHED_ACCUMULATORS * costs.epilogue_factor
        self._epilogue += kernel.stores_directly * results / _DIRECT_STORES
        self._epilogue += costs.epilogue_extra
        self._partial_bytes = results * of_a * of_b * operands.epilogue.accumulator_dtype.size

    def lower_bound(self, target: Target) -> float:
        """As if every wave were full, and splitting cost nothing."""
        clusters = self.kernel.sure_clusters(target)
        step = self._step(clusters, target, self._one_wave_load_step, self._l2_step)
        return self._start + self._tiles / clusters * (self._steps * step + self._epilogue)

    def at_best(self, target: Target, splits: int | None) -> Choice:
        clusters = self.kernel.sure_clusters(target)
        last_wave, counts = self._tiles % clusters, {splits or 1}
        if splits is None and last_wave and self.kernel.can_split:
            # Those that fill half a wave, or one, or two.
            counts |= {halves * clusters // (2 * last_wave) for halves in (1, 2, 4)} - {0}
        ways = [split(self._tiles, self._steps, clusters, count) for count in sorted(counts)]
        time, best = min(((self._time(x, target), x) for x in ways), key=lambda x: x[0])
        return Choice(time, self.kernel, best.splits if best.split_tiles else 1)

    def _time(self, way: Split, target: Target) -> float:
        clusters, costs = self.kernel.sure_clusters(target), self._costs
        load_step = self._one_wave_load_step if way.units <= clusters else self._load_step

        def waves(units: int, steps: int, l2_step: float) -> float:
            def wave(busy: int) -> float:
                return steps * self._step(busy, target, load_step, l2_step) + self._epilogue

            full, rest = divmod(units, clusters)
            return (full and full * wave(clusters)) + (rest and wave(rest))

        time = self._start + waves(way.whole_tiles, self._steps, self._l2_step)
        if not way.split_tiles:
            return time
        partials = way.split_tiles * way.splits
        share = costs.traffic.split_l2_share if self._blocks > 1 else SPLIT_L2_SHARE
        time += waves(partials, way.split_steps, self._l2_step / share)
        time += costs.reduce_start + way.splits * costs.reduce_per_split
        return time + partials * self._blocks * self._partial_bytes / _REDUCED_BYTES

    def _step(self, busy: int, target: Target, load_step: float, l2_step: float) -> float:
        share, traffic = busy / (target.sm_count // self._blocks or 1), self._costs.traffic
        mmas = self._costs.mma_step * (1 + _CROWDING * share)
        idle = traffic.idle_memory + (share > 0.5) * traffic.uneven_memory
        memory = busy * self._memory_step * (1 + idle * (1 - share))
        return _slowest(mmas, load_step, busy * l2_step, memory) + share * self._powered_step


def _slowest(a: float, b: float, c: float, d: float = 0) -> float:
    """A little more where two are close, since they never overlap perfectly."""
    return float((a**6 + b**6 + c**6 + d**6) ** (1 / 6))
