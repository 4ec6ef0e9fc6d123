"""A model of the machine, which says how long a GEMM kernel will take."""

from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm.reduction import Split, split
from nvrtc_kernels.ops.gemm.tiling import Tiling


class Shape(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Estimate:
    def __init__(self, kernel: Tiling, shape: Shape) -> None:
        self.kernel = kernel
        m, n = (shape.n, shape.m) if kernel.operands.outcome.transposed else (shape.m, shape.n)
        self.patches = shape.batch * prod(kernel.patch_grid(m, n))
        if kernel.operands.grouped:
            self.patches = shape.batch * prod(kernel.patch_grid(m // max(shape.batch, 1), n))
        self._steps = max(ceil_div(shape.k, kernel.tile[2]), 1)

    def split(self, clusters: int, parts: int) -> Split:
        return split(self.patches, self._steps, clusters, parts)

    def seconds(self, cut: Split, target: Target) -> float:
        tile_m, tile_n, _ = self.kernel.tile
        clusters = self.kernel.resident_clusters(target)
        step = max(tile_m * tile_n / 32, (tile_m + tile_n) * 2.8)
        steps = ceil_div(cut.whole_patches, clusters) * (self._steps + 1)
        steps += ceil_div(cut.split_patches * cut.parts, clusters) * (cut.part_steps + 10)
        return (steps * step + 4000 * bool(cut.split_patches)) / 1.6e9
