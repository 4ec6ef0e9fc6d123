"""Split-K: which tiles are split, and the kernel that reduces their partial results."""

from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, KernelStep
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS, Epilogue
from nvrtc_kernels.ops.gemm.kernel import GemmKernel

_THREADS = 128
_SWAP_AB_COLUMNS = 16  # that a warp takes
_RESIDENT_BLOCKS = 600  # about; past one wave, a thread's start costs more than its loads


class Split(NamedTuple):
    """Only the last wave's cluster tiles are split."""

    whole_tiles: int
    split_tiles: int
    splits: int
    split_steps: int

    @property
    def units(self) -> int:
        return self.whole_tiles + self.split_tiles * self.splits


def split(tiles: int, last: int, k_steps: int, splits: int) -> Split:
    """Cuts the `last` tiles into `splits`, or fewer if some would be empty."""
    split_steps = ceil_div(k_steps, splits)
    last = last if split_steps < k_steps else 0
    return Split(tiles - last, last, ceil_div(k_steps, split_steps), split_steps)


@cache
def reduce_variant(epilogue: Epilogue) -> Variant:
    """One kernel serves a product and its transpose, unless it must know which way to reduce."""
    epilogue = epilogue if epilogue.reductions else replace(epilogue, transposed=False)
    params = declare_params(
        **epilogue.params,
        partials=pointer_to(f"const {epilogue.accumulator_dtype.cpp}"),
        partial_size=LONG,
        tile_shape=INT.array(4),
        whole_tiles=UINT,
        **dict.fromkeys(("partial_columns", "pair_offset", "splits", "vectors"), INT),
        **dict.fromkeys(("is_transposed", "is_swap_ab"), INT),
    )
    dtypes = epilogue.accumulator_dtype.name, epilogue.out_dtype.name
    name = "_".join(["nk_split_k_reduce", *dtypes, *epilogue.label])
    template = "gemm/split_k_reduce.cu.jinja"
    return Variant(name, template, epilogue, params, _THREADS, options=COMPILE_OPTIONS)


def reduced_block(epilogue: Epilogue) -> tuple[int, int]:
    """That a warp takes, if the epilogue has reductions: two vectors down, and four across."""
    return 16, 4 * ALIGNMENT // epilogue.accumulator_dtype.size


def reduce_step(
    kernel: GemmKernel, way: Split, partials: Tensor, of_epilogue: dict[str, Argument]
) -> KernelStep:
    (tile_m, tile_n, _), (rows, columns) = kernel.compiled.tile, kernel.result_tile
    tiles = way.split_tiles * prod(kernel.cluster)
    epilogue, is_swap_ab = kernel.operands.epilogue, kernel.operands.swaps_at_launch
    values = rows * round_up(columns, _SWAP_AB_COLUMNS if is_swap_ab else 1)
    blocks_per_tile = ceil_div(values * partials.dtype.size, ALIGNMENT * _THREADS)
    vectors = 4 if is_swap_ab or tiles * blocks_per_tile > _RESIDENT_BLOCKS else 1
    vectors = 2 if epilogue.reductions else vectors
    arguments: dict[str, Argument] = {
        **of_epilogue,
        "partials": partials,
        "partial_size": tile_m * tile_n,
        "tile_shape": (rows, columns, *kernel.cluster),
        "whole_tiles": way.whole_tiles,
        "partial_columns": tile_n,
        "pair_offset": (tile_m - rows) * tile_n + tile_n - columns,
        "splits": way.splits,
        "vectors": vectors,
        "is_transposed": epilogue.transposed and not epilogue.reductions,
        "is_swap_ab": is_swap_ab,
    }
    grid = tiles, ceil_div(blocks_per_tile, vectors), 1
    return KernelStep(reduce_variant(epilogue), grid, arguments)
