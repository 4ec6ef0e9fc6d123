"""Split-K: which tiles are cut into parts, and the kernel that adds the parts up."""

from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, KernelStep
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.ops.gemm.outcome import COMPILE_OPTIONS, Outcome
from nvrtc_kernels.ops.gemm.tiling import Tiling

_THREADS = 128
_TURNED_COLUMNS = 16  # that a warp takes
_RESIDENT_BLOCKS = 600  # about; past one wave, a thread's start costs more than its loads


class Split(NamedTuple):
    """Only the last wave's patches are cut."""

    whole_patches: int
    split_patches: int
    parts: int
    part_steps: int

    @property
    def units(self) -> int:
        return self.whole_patches + self.split_patches * self.parts


def split(patches: int, k_steps: int, clusters: int, parts: int) -> Split:
    """Into `parts`, or fewer if some would be empty."""
    part_steps = ceil_div(k_steps, parts)
    cut = patches % clusters if part_steps < k_steps else 0
    return Split(patches - cut, cut, ceil_div(k_steps, part_steps), part_steps)


@cache
def reduction_variant(outcome: Outcome) -> Variant:
    """One kernel serves a product and its transpose."""
    outcome = replace(outcome, transposed=False)
    params = declare_params(
        **outcome.params,
        parts=pointer_to(f"const {outcome.sum_dtype.cpp}"),
        part_size=LONG,
        patch=INT.array(4),
        whole_patches=UINT,
        **dict.fromkeys(("part_columns", "pair_offset", "splits", "runs"), INT),
        **dict.fromkeys(("is_transposed", "is_turned"), INT),
    )
    words = ["nk_add_parts", outcome.sum_dtype.name, outcome.out_dtype.name, *outcome.label]
    template = "gemm_reduction.cu.jinja"
    return Variant("_".join(words), template, outcome, params, _THREADS, options=COMPILE_OPTIONS)


def reduction_step(
    kernel: Tiling, cut: Split, parts: Tensor, finishing: dict[str, Argument]
) -> KernelStep:
    (tile_m, tile_n, _), (rows, columns) = kernel.widest.tile, kernel.result_tile
    tiles = cut.split_patches * prod(kernel.cluster)
    is_turned = kernel.operands.turned
    sums = rows * round_up(columns, _TURNED_COLUMNS if is_turned else 1)
    blocks_per_tile = ceil_div(sums * parts.dtype.size, ALIGNMENT * _THREADS)
    runs = 4 if is_turned or tiles * blocks_per_tile > _RESIDENT_BLOCKS else 1
    arguments: dict[str, Argument] = {
        **finishing,
        "parts": parts,
        "part_size": tile_m * tile_n,
        "patch": (rows, columns, *kernel.cluster),
        "whole_patches": cut.whole_patches,
        "part_columns": tile_n,
        "pair_offset": (tile_m - rows) * tile_n + tile_n - columns,
        "splits": cut.parts,
        "runs": runs,
        "is_transposed": kernel.operands.outcome.transposed,
        "is_turned": is_turned,
    }
    grid = tiles, ceil_div(blocks_per_tile, runs), 1
    return KernelStep(reduction_variant(kernel.operands.outcome), grid, arguments)
