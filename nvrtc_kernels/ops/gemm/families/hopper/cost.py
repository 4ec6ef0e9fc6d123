"""What the `hopper` family's kernels cost, as fitted on an H100. Times are in microseconds."""

from math import prod

from nvrtc_kernels.ops.arch.sm90 import MMA_ROWS
from nvrtc_kernels.ops.gemm.cost import Costs, Traffic
from nvrtc_kernels.ops.gemm.families.hopper.geometry import SKINNY_WIDTHS, Geometry
from nvrtc_kernels.ops.gemm.kernel import TileGrid
from nvrtc_kernels.ops.gemm.problem import ProblemShape

# What one SM does in a microsecond.
_MMA_BYTES = 9e6  # multiply-adds, times the size of an operand's element
_PROMOTED_MMA_BYTES = 8.6e6
_PROMOTED_BY_HALVES_BYTES = 8.2e6  # in a tile 256 wide
_FP64_MULTIPLY_ADDS = 2.7e5
_LONE_FP64_MULTIPLY_ADDS = 1.8e5  # by a single warpgroup
_SHARED_BYTES = 2.3e5

# With a runtime width: a tile's load on L2, by how many blocks of a cluster share it, or if two
# neighbours do. Blocks far apart also miss one line twice, which counts most if few read it.
_CLUSTER_LOADS, _FAR_MISSES = {1: 0.76, 2: 0.988, 4: 0.415}, 3.52
_NEIGHBOURS_LOAD, _NEIGHBOURS_MISSES = 0.824, 1.12

_SHORT_STEP, _SHORTEST_SKINNY_STEP, _CONVERTING_STEP = 0.09, 0.14, 0.24
_RUNTIME_WIDTH_STEP = 0.0051  # if its steps are not short
_NARROWER_EPILOGUE = 0.362  # since TMA cannot store the last columns
_CLUSTER_STARTS = {1: 0, 2: 0.068, 4: 0.394, 8: 0.635}
_REREAD_WEIGHTS = 1.1  # times as long, if a few rows take two skinny tiles

_USUAL = Costs()
# That reduction has few threads, each of which waits for every split.
_SWAP_AB = Costs(epilogue_factor=1.35, reduce_start=1.62, reduce_per_split=0.58)
_FEW_ROWS_TRAFFIC = Traffic(uneven_memory=0.1)  # for tiles that are not skinny
# A runtime width gives many more launches to choose between, so its fit is finer.
_RUNTIME_WIDTH_TRAFFIC = Traffic(
    memory_bytes=3.1e6,
    split_l2_share=0.93,
    idle_memory=0.157,
    uneven_memory=0.1,
    powered_bytes=1.67e6,
)


def costs(kernel: Geometry, shape: ProblemShape, grid: TileGrid) -> Costs:
    operands = kernel.operands
    usual = _SWAP_AB if operands.swaps_at_launch else _USUAL
    is_mostly_empty = shape.m <= max(SKINNY_WIDTHS) and not operands.is_skinny
    traffic = _FEW_ROWS_TRAFFIC if is_mostly_empty else usual.traffic
    shortest = _SHORTEST_SKINNY_STEP if kernel.shares_its_sm else usual.shortest_step
    is_narrower = kernel.tile[1] < kernel.compiled.tile[1] and not operands.swaps_at_launch
    return usual._replace(
        mma_step=_mma_step(kernel),
        traffic=_RUNTIME_WIDTH_TRAFFIC if kernel.allows_runtime_width else traffic,
        shortest_step=_SHORT_STEP if kernel.has_short_steps else shortest,
        l2_loads=_l2_loads(kernel, shape, grid) if kernel.allows_runtime_width else None,
        memory_factor=_REREAD_WEIGHTS if kernel.shares_its_sm and grid[1] > 1 else 1,
        cluster_start=_CLUSTER_STARTS[prod(kernel.cluster)] * kernel.has_runtime_width,
        epilogue_extra=_NARROWER_EPILOGUE * is_narrower,
    )


def _mma_step(kernel: Geometry) -> float:
    operands, (tile_m, tile_n, depth) = kernel.operands, kernel.tile
    if operands.is_full_precision:
        rate = _FP64_MULTIPLY_ADDS if tile_m > MMA_ROWS else _LONE_FP64_MULTIPLY_ADDS
        return prod(kernel.tile) / rate
    rate = _MMA_BYTES
    if operands.promotes:
        rate = _PROMOTED_BY_HALVES_BYTES if tile_n == 256 else _PROMOTED_MMA_BYTES
    besides = operands.converts * operands.tensor_counts[0] * _CONVERTING_STEP
    besides += _RUNTIME_WIDTH_STEP * (kernel.has_runtime_width and not kernel.has_short_steps)
    # Every strip of 64 rows reads all of B's tile.
    reading = tile_m // MMA_ROWS * (MMA_ROWS + tile_n) / _SHARED_BYTES
    return depth * operands.dtype_b.size * max(tile_m * tile_n / rate, reading) + besides


def _l2_loads(kernel: Geometry, shape: ProblemShape, grid: TileGrid) -> tuple[float, float]:
    (down, across), (m, n) = kernel.cluster, kernel.operands.rows_and_columns(shape)

    def of(sharers: int, readers: int, is_along_the_order: bool) -> float:
        if is_along_the_order and down * across == 1:
            return _NEIGHBOURS_LOAD + _NEIGHBOURS_MISSES / max(readers, 1)
        misses = _FAR_MISSES / readers if sharers == 1 and readers > 1 else 0
        return down * across * (_CLUSTER_LOADS[sharers] + misses)

    along_n = kernel.rasterizes_along_n(grid)
    # The last tile of each is loaded only as far as it has rows.
    a_share = m / (grid[0] * down * min(kernel.tile[0], m) or 1)
    b_share = n / (grid[1] * across * min(kernel.tile[1], n) or 1)
    return a_share * of(across, grid[1], along_n), b_share * of(down, grid[0], not along_n)
