"""The `hopper` family's side of the protocol: which kernels exist, and which a config picks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Self

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.ops.arch.sm90 import MMA_ROWS
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.cost import slowest
from nvrtc_kernels.ops.gemm.families.hopper import defaults, launch
from nvrtc_kernels.ops.gemm.families.hopper.converting import HopperConverting
from nvrtc_kernels.ops.gemm.families.hopper.geometry import SKINNY_WIDTHS, Geometry
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.kernel import GemmKernel, Views, require_known_cluster
from nvrtc_kernels.ops.gemm.paths import Operands
from nvrtc_kernels.ops.gemm.problem import ProblemShape

_WIDEST = {64: 256, 128: 256, 192: 192, 256: 128}  # by height, whose accumulators fit in registers
TILES = [(m, n) for m, widest in _WIDEST.items() for n in range(64, widest + 1, 64)]
_PINGPONG_TILES = [(128, 128), (128, 192)]  # which one warpgroup holds
_MOST_FP64_ACCUMULATORS = 64  # for each thread
_MOST_DEFAULT_STAGES = 8
_HALF_AN_SM_BYTES = 113 * 1024

# What one SM does in a microsecond.
_MMA_BYTES = 9e6  # multiply-adds, times the size of an operand's element
_PROMOTED_MMA_BYTES = 8.6e6, 8.2e6  # if a step is one MMA wide, and if it is cut into slices
_FP64_MULTIPLY_ADDS = 2.7e5
_SHARED_BYTES = 2.3e5


@dataclass(frozen=True)
class HopperGemm(Geometry):
    family, only_on, priority = "hopper", HOPPER, 1

    @classmethod
    def paths(cls, spec: GemmFields, config: GemmConfig, shape: ProblemShape) -> list[Operands]:
        return defaults.paths(spec, config, shape)

    @classmethod
    def kernels(
        cls, operands: Operands, config: GemmConfig, target: Target
    ) -> Sequence[GemmKernel]:
        if operands.converts:
            return HopperConverting.kernels(operands, config, target)
        shapes, depth = cls._tile_shapes(operands), operands.step_depth
        entries = [((m, n, depth), x) for m, n, x in defaults.tiles(operands) if (m, n) in shapes]
        if config.tile is not None:
            clusters = [cluster for tile, cluster in entries if tile == config.tile]
            entries = [(config.tile, cluster) for cluster in clusters or defaults.CLUSTERS]
        kernels: list[GemmKernel] = []
        refusal = None
        for tile, cluster in entries:
            try:
                kernel = cls._configure(operands, tile, config.cluster or cluster, config.stages)
            except SpecError as error:
                refusal = error
                continue
            kernels += kernel._launches(config) if kernel.has_runtime_width else [kernel]
        if refusal and not kernels:
            raise refusal
        return list(dict.fromkeys(kernels))

    @classmethod
    def tuning_extras(cls, spec: GemmFields, operands: Operands) -> list[Self]:
        extras, has_none = [], operands.is_skinny or operands.pingpong or operands.converts
        for m, n, cluster in () if has_none else defaults.TUNING_EXTRAS:
            with suppress(SpecError):
                extras.append(cls._configure(operands, (m, n, operands.step_depth), cluster, None))
        return extras

    def mma_microseconds(self, target: Target) -> float:
        operands, (tile_m, tile_n, depth) = self.operands, self.tile
        if operands.is_full_precision:  # one warpgroup cannot keep those tensor cores busy
            return prod(self.tile) / _FP64_MULTIPLY_ADDS * (1 if tile_m > MMA_ROWS else 1.5)
        # From shared memory, a strip of 64 rows reads all of B's tile, and its own for each slice.
        slices = tile_n // self.atom_columns
        reading = tile_m // MMA_ROWS * (slices * MMA_ROWS + tile_n) / _SHARED_BYTES
        rate = _PROMOTED_MMA_BYTES[slices > 1] if operands.promotes else _MMA_BYTES
        step = depth * operands.dtype_b.size * slowest(tile_m * tile_n / rate, reading)
        return float(step)

    @cached_property
    def variant(self) -> Variant:
        return launch.variant(self.compiled)

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        launch.add_steps(program, self, views, splits, target)

    @property
    def config(self) -> GemmConfig:
        return replace(
            super().config,
            cluster=(*self.cluster, self.joined),
            turned=self.operands.swaps_at_launch or None,
            pingpong=self.operands.pingpong or None,
        )

    def within_pairs(self) -> Self:
        if self.has_runtime_width and prod(self.cluster) > 2:
            return replace(self, cluster=(2, 1) if self.cluster[0] >= self.cluster[1] else (1, 2))
        return super().within_pairs()

    def _launches(self, config: GemmConfig) -> Iterator[Self]:
        """The ways to run a kernel with a runtime width, the narrowest first."""
        tile_m, tile_n, depth = self.tile
        widths = [tile_n] if config.tile else [*self.narrower_widths, tile_n]
        clusters = [config.cluster] if config.cluster else defaults.RUNTIME_CLUSTERS
        for cluster, width in product(clusters, widths):
            each = self._configure(self.operands, (tile_m, width, depth), cluster, config.stages)
            if each.has_runtime_width:
                yield each

    @classmethod
    def _tile_shapes(cls, operands: Operands) -> list[tuple[int, int]]:
        shapes = _PINGPONG_TILES if operands.pingpong else TILES
        if operands.is_skinny:
            shapes = [(m, n) for m in (64, 128, 256) for n in SKINNY_WIDTHS]
        # A thread must hold both products' accumulators for the same elements of the result.
        if operands.tensor_counts[0] > 1:
            shapes = [(m, n) for m, n in shapes if m in (128, 256) and n <= 128]
        if operands.tensor_counts[1] > 1:
            shapes = [(m, n) for m, n in shapes if m < 256 and n in (128, 256)]
        if operands.is_full_precision:
            kernels = (cls(operands, shape, (1, 1), 0) for shape in shapes)
            fit = (x for x in kernels if x.accumulators <= _MOST_FP64_ACCUMULATORS)
            shapes = [(each.tile[0], each.tile[1]) for each in fit if each.consumers < 3]
        return shapes

    @classmethod
    def _configure(
        cls, operands: Operands, tile: tuple[int, ...], cluster: tuple[int, ...], stages: int | None
    ) -> Self:
        """Refuses what the kernel cannot do, and fills shared memory if `stages` is unset."""
        shapes, bare = cls._tile_shapes(operands), cls(operands, tile, cluster, stages=0)
        depths = [64, 128] if operands.dtype_a.bits == 16 else [operands.step_depth]
        compiled = bare.compiled.tile if tile[1] in bare.compiled.possible_widths else tile
        if compiled[:2] not in shapes or tile[2] not in depths:
            listed = ", ".join(f"{m}x{n}" for m, n in shapes)
            narrower = (
                f" With K = {depths[0]}, N may be any smaller multiple of 8 above 32, or of 16 "
                "if the result has 8 bits."
            )
            raise SpecError(
                f"tile is {tile}, which has no kernel for these operands. Use K in {depths}, and "
                f"M x N in {listed}." + narrower * bare.allows_runtime_width
            )
        if operands.swaps_at_launch and not bare.can_swap_ab:
            raise SpecError(f"tile is {tile}, which has no swap-AB (turned). Use K = {depths[0]}.")
        if operands.is_skinny and cluster != (1, 1):
            raise SpecError(f"cluster is {cluster}. With tile {tile} here, leave it out.")
        require_known_cluster(cluster)
        if (most := bare.most_stages) < 2:  # a stage is released only once the next is in use
            raise SpecError(f"tile is {tile}, and shared memory cannot hold two. Shrink it.")
        if stages and stages > most:
            raise SpecError(
                f"stages is {stages}, too many for shared memory with tile {tile}. "
                f"Use at most {most}."
            )
        enough = most if bare.has_runtime_width else _MOST_DEFAULT_STAGES
        if bare.shares_its_sm:
            enough = (_HALF_AN_SM_BYTES - bare.epilogue_bytes) // bare.stage_bytes
        return replace(bare, stages=stages or min(most, enough))
