"""A model of the machine, which says how long a GEMM kernel will take.

A wave of tiles waits for the slowest of the SM, L2 and memory. Hopper's rates are fitted to timings
of every kernel and split on random shapes, on an H100. A fit is judged by what its choices lose to
the best on shapes that it has not seen. The portable family's rates are estimates from datasheets.
Times are in microseconds.
"""

from math import hypot, inf, prod
from typing import NamedTuple

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.ops.gemm.hopper import NARROW_WIDTHS
from nvrtc_kernels.ops.gemm.portable import PortableGemm
from nvrtc_kernels.ops.gemm.reduction import Split, split
from nvrtc_kernels.ops.gemm.tiling import Tiling
from nvrtc_kernels.ops.hopper import MMA_ROWS, SLAB_ROW_BYTES

# What one SM does in a microsecond.
_MMA_BYTES = 9e6  # multiply-adds, times the size of an operand's element
_PROMOTED_MMA_BYTES = 8.6e6
_PROMOTED_BY_HALVES_BYTES = 8.2e6  # in a tile 256 wide
_FP64_MULTIPLY_ADDS = 2.7e5
_LONE_FP64_MULTIPLY_ADDS = 1.8e5  # by a single warpgroup
_LOADED_BYTES = 2.2e5
_SHARED_BYTES = 2.3e5
_FINISHED_SUMS = 1.5e4
_DIRECT_STORES = 6.8e3

# What the whole card moves in a microsecond.
_L2_BYTES = 1.38e7  # as the SMs see it: neighbours' requests for one line are merged
_SPLIT_L2_SHARE = 0.73  # since fewer of them are
_MEMORY_BYTES = 2.83e6
_REDUCED_BYTES = 1.55e6
_REREAD_WEIGHTS = 1.1  # times as long, if a few rows take two narrow tiles

# For operands that may narrow: a tile's load on L2, by how many blocks of a cluster share it, or if
# two neighbours do. Blocks far apart also miss one line twice, which counts most if few read it.
_CLUSTER_LOADS, _FAR_MISSES = {1: 0.76, 2: 0.988, 4: 0.415}, 3.52
_NEIGHBOURS_LOAD, _NEIGHBOURS_MISSES = 0.824, 1.12

_CROWDING = 0.35  # how much longer MMAs take when every SM runs them, since power lowers the clock
_ROUND_TRIP = 1.07  # of a slot, from its release until it is full again
_SHORT_STEP, _SHORTEST_NARROW_STEP, _SHORTEST_OTHER_STEP = 0.09, 0.14, 0.18
_CONVERTING_STEP = 0.24
_NARROWING_STEP = 0.0051  # if it has a choice of widths, and its steps are not short
_START = 2.0
_CLUSTER_STARTS = {1: 0, 2: 0.068, 4: 0.394, 8: 0.635}
_TURNED_FINISHING = 1.35  # times as long
_REDUCTION_START, _TURNED_REDUCTION_START = 1.3, 1.62
_TURNED_PART = 0.58  # that reduction has few threads, each of which waits for every part


class _Traffic(NamedTuple):
    """How fast operands reach the SMs, and results leave them."""

    l2_bytes: float
    memory_bytes: float
    split_l2_share: float = _SPLIT_L2_SHARE  # for clusters, which rely less on merged requests
    idle_memory: float = 0  # how much longer memory takes as the busy SMs fall to none
    uneven_memory: float = 0  # added to that past half of them, when some must share a TPC
    powered_bytes: float = inf  # that cost a microsecond, in lower clocks, if each SM loads them
    narrowed_finish: float = 0.225  # since TMA cannot store the last columns


_USUAL_TRAFFIC = _Traffic(_L2_BYTES, _MEMORY_BYTES)
_FEW_ROWS_TRAFFIC = _USUAL_TRAFFIC._replace(uneven_memory=0.1)  # for tiles that are not narrow
# Operands that may narrow have many more launches to choose between, so their fit is finer.
_NARROWING_TRAFFIC = _Traffic(
    _L2_BYTES,
    memory_bytes=3.1e6,
    split_l2_share=0.93,
    idle_memory=0.157,
    uneven_memory=0.1,
    powered_bytes=1.67e6,
    narrowed_finish=0.362,
)


class _Rates(NamedTuple):
    """For portable kernels. The first four are one SM's."""

    mma_bytes: float
    fp32_multiply_adds: float
    fp64_multiply_adds: float
    shared_bytes: float
    l2_bytes: float
    memory_bytes: float


# By compute capability: an A100, RTX 3090, Jetson AGX Orin, RTX 4090, H100, B200 and RTX 5090.
_PORTABLE_RATES = {
    80: _Rates(2.9e6, 9.0e4, 9.0e4, 1.8e5, 4.0e6, 1.5e6),
    86: _Rates(8.7e5, 2.2e5, 3.4e3, 2.2e5, 2.3e6, 8.5e5),
    87: _Rates(2.7e6, 1.7e5, 2.6e3, 1.7e5, 6.0e5, 2.0e5),
    89: _Rates(1.3e6, 3.2e5, 5.0e3, 3.2e5, 5.0e6, 9.0e5),
    90: _Rates(4.6e6, 2.2e5, 1.1e5, 2.3e5, 5.5e6, _MEMORY_BYTES),
    100: _Rates(4.6e6, 2.4e5, 1.2e5, 2.4e5, 1.0e7, 7.0e6),
    120: _Rates(1.2e6, 3.1e5, 4.8e3, 3.1e5, 7.0e6, 1.6e6),
}


class Shape(NamedTuple):
    batch: int  # or the number of groups, which then share the rows
    m: int
    n: int
    k: int

    def oriented(self, kernel: Tiling) -> tuple[int, int]:
        """The kernel's rows and columns."""
        is_swapped = kernel.operands.outcome.transposed != kernel.operands.turned
        return (self.n, self.m) if is_swapped else (self.m, self.n)


class Estimate:
    def __init__(self, kernel: Tiling, shape: Shape, capability: int) -> None:
        self.kernel, operands, batch, k = kernel, kernel.operands, shape.batch, shape.k
        (tile_m, tile_n, depth), (rows, columns) = kernel.tile, kernel.result_tile
        m, n = shape.oriented(kernel)
        grid = kernel.patch_grid(m, n)
        self.patches = batch * prod(grid)
        if operands.grouped:  # each group wastes half a patch, on average
            m = ceil_div(m, max(batch, 1))
            down = max(batch, ceil_div(batch * (m + rows // 2), rows * kernel.cluster[0]))
            self.patches = down * grid[1]
        self._steps = max(ceil_div(k, depth), 1)
        self._blocks = prod(kernel.cluster)
        self._start = _START + _CLUSTER_STARTS[self._blocks] * kernel.narrows

        a_size, b_size = (
            parts * dtype.size
            for parts, dtype in zip(
                operands.parts, (operands.dtype_a, operands.dtype_b), strict=True
            )
        )
        a_bytes, b_bytes = min(rows, m) * depth * a_size, min(columns, n) * depth * b_size
        if isinstance(kernel, PortableGemm):
            rates = _PORTABLE_RATES[capability]
            self._mma_step = _multiplying_in_warps(kernel, rates)
            traffic = _Traffic(rates.l2_bytes, rates.memory_bytes)
        else:
            self._mma_step = _multiplying(kernel)
            traffic = _hopper_traffic(kernel, shape.m)
        self._traffic, self._powered_step = traffic, (a_bytes + b_bytes) / traffic.powered_bytes
        self._feeding_step, self._one_wave_feeding_step = (
            _feeding(kernel, a_bytes + b_bytes, stages)
            for stages in (kernel.stages, kernel.one_wave_stages)
        )
        a_loads, b_loads = _l2_loads(kernel, m, n, grid)
        self._l2_step = (a_bytes * a_loads + b_bytes * b_loads) / traffic.l2_bytes
        if k * operands.dtype_a.size % (2 * ALIGNMENT) == ALIGNMENT:  # rows straddle L2's sectors
            self._l2_step *= 2
        moved = batch * (k * (m * a_size + n * b_size) + m * n * operands.out_dtype.size)
        self._memory_step = moved / traffic.memory_bytes / max(self.patches * self._steps, 1)
        if kernel.shares_its_sm and grid[1] > 1:
            self._memory_step *= _REREAD_WEIGHTS
        results = min(rows, m) * min(columns, n)
        self._finishing = tile_m * tile_n / _FINISHED_SUMS * _TURNED_FINISHING**operands.turned
        self._finishing += kernel.stores_directly * results / _DIRECT_STORES
        self._finishing += traffic.narrowed_finish * (
            tile_n < kernel.widest.tile[1] and not operands.turned
        )
        self._part_bytes = results * prod(operands.parts) * operands.outcome.sum_dtype.size

    def split(self, clusters: int, parts: int) -> Split:
        return split(self.patches, self._steps, clusters, parts)

    def least_microseconds(self, target: Target) -> float:
        """As if every wave were full, and cutting cost nothing."""
        clusters = self.kernel.sure_clusters(target)
        step = self._step(clusters, target, self._one_wave_feeding_step, self._l2_step)
        return self._start + self.patches / clusters * (self._steps * step + self._finishing)

    def microseconds(self, cut: Split, target: Target) -> float:
        clusters = self.kernel.sure_clusters(target)
        feeding = self._one_wave_feeding_step if cut.units <= clusters else self._feeding_step

        def waves(units: int, steps: int, l2_step: float) -> float:
            def wave(busy: int) -> float:
                return steps * self._step(busy, target, feeding, l2_step) + self._finishing

            full, rest = divmod(units, clusters)
            return (full and full * wave(clusters)) + (rest and wave(rest))

        time = self._start + waves(cut.whole_patches, self._steps, self._l2_step)
        if not cut.split_patches:
            return time
        parts = cut.split_patches * cut.parts
        share = self._traffic.split_l2_share if self._blocks > 1 else _SPLIT_L2_SHARE
        time += waves(parts, cut.part_steps, self._l2_step / share)
        is_turned = self.kernel.operands.turned
        time += (
            _TURNED_REDUCTION_START + cut.parts * _TURNED_PART if is_turned else _REDUCTION_START
        )
        return time + parts * self._blocks * self._part_bytes / _REDUCED_BYTES

    def _step(self, busy: int, target: Target, feeding: float, l2_step: float) -> float:
        share = busy / (target.sm_count // self._blocks or 1)
        mmas = self._mma_step * (1 + _CROWDING * share)
        idle = self._traffic.idle_memory + (share > 0.5) * self._traffic.uneven_memory
        memory = busy * self._memory_step * (1 + idle * (1 - share))
        return _slowest(mmas, feeding, busy * l2_step, memory) + share * self._powered_step


def _hopper_traffic(kernel: Tiling, rows: int) -> _Traffic:
    if kernel.operands.may_narrow:
        return _NARROWING_TRAFFIC
    is_mostly_empty = rows <= max(NARROW_WIDTHS) and not kernel.operands.narrow
    return _FEW_ROWS_TRAFFIC if is_mostly_empty else _USUAL_TRAFFIC


def _l2_loads(kernel: Tiling, m: int, n: int, grid: tuple[int, int]) -> tuple[float, float]:
    """How many tiles of A, and of B, a cluster's step counts for."""
    (down, across), (patch_rows, patch_columns) = kernel.cluster, grid
    if not kernel.operands.may_narrow or isinstance(kernel, PortableGemm):
        return down, across

    def of(sharers: int, readers: int, is_along_the_order: bool) -> float:
        if is_along_the_order and down * across == 1:
            return _NEIGHBOURS_LOAD + _NEIGHBOURS_MISSES / max(readers, 1)
        misses = _FAR_MISSES / readers if sharers == 1 and readers > 1 else 0
        return down * across * (_CLUSTER_LOADS[sharers] + misses)

    runs_across = kernel.runs_across(patch_rows, patch_columns)
    # The last tile of each is loaded only as far as it has rows.
    a_share = m / (patch_rows * down * min(kernel.tile[0], m) or 1)
    b_share = n / (patch_columns * across * min(kernel.tile[1], n) or 1)
    return (
        a_share * of(across, patch_columns, runs_across),
        b_share * of(down, patch_rows, not runs_across),
    )


def _feeding(kernel: Tiling, step_bytes: int, stages: int | None) -> float:
    shortest = _SHORTEST_NARROW_STEP if kernel.shares_its_sm else _SHORTEST_OTHER_STEP
    return _slowest(
        step_bytes / _LOADED_BYTES,
        _ROUND_TRIP / (stages - 1) if stages else 0,
        _SHORT_STEP if kernel.has_short_steps else shortest,
    )


def _multiplying(kernel: Tiling) -> float:
    operands, (tile_m, tile_n, depth) = kernel.operands, kernel.tile
    if operands.is_full_precision:
        rate = _FP64_MULTIPLY_ADDS if tile_m > MMA_ROWS else _LONE_FP64_MULTIPLY_ADDS
        return prod(kernel.tile) / rate
    rate = _MMA_BYTES
    if operands.promotes:
        rate = _PROMOTED_BY_HALVES_BYTES if tile_n == 256 else _PROMOTED_MMA_BYTES
    besides = operands.converts * operands.parts[0] * _CONVERTING_STEP
    besides += _NARROWING_STEP * (kernel.narrows and not kernel.has_short_steps)
    # Every strip of 64 rows reads all of B's tile.
    reading = tile_m // MMA_ROWS * (MMA_ROWS + tile_n) / _SHARED_BYTES
    return depth * operands.dtype_b.size * max(tile_m * tile_n / rate, reading) + besides


def _multiplying_in_warps(kernel: PortableGemm, rates: _Rates) -> float:
    (tile_m, tile_n, _), (down, across) = kernel.tile, kernel.warps
    rate = {
        "Tensor": rates.mma_bytes / kernel.operands.dtype_a.size / (1 + 3 * kernel.widens),
        "Fp32": rates.fp32_multiply_adds,
        "Fp64": rates.fp64_multiply_adds,
    }[kernel.math]
    # A row of a tile is written once, and read by each warp beside it.
    rows = tile_m * (1 + across) + tile_n * (1 + down)
    return hypot(prod(kernel.tile) / rate, rows * SLAB_ROW_BYTES / rates.shared_bytes)


def _slowest(a: float, b: float, c: float, d: float = 0) -> float:
    """A little more where two are close, since they never overlap perfectly."""
    return float((a**6 + b**6 + c**6 + d**6) ** (1 / 6))
