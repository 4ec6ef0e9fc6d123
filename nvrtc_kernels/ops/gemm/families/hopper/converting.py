"""The `hopper` family's kernels that convert their weights on load."""

from dataclasses import dataclass
from functools import cached_property
from math import hypot, prod

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, TENSOR_MAP
from nvrtc_kernels.core.program import Argument, Program, TensorMap, tma_can_write
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.ops.arch import sm80, sm90
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.converting import TEMPLATE, ConvertingGemm, Tiles
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.families.hopper import gather
from nvrtc_kernels.ops.gemm.kernel import Views
from nvrtc_kernels.ops.gemm.paths import Operands

MOST_ROWS = 1536  # above which the weights are dequantised ahead

_TILES = [(rows, columns) for columns in (64, 128, 192, 256) for rows in (16, 32, 64, 96, 128)]
_DEFAULT_TILES = [(rows, columns) for rows in (16, 64, 128) for columns in (128, 192, 256)]
_DEFAULT_TILES += [(32, 256), (96, 192), (96, 256), (256, 128)]
_UNSPLIT_TILES = [(16, 64), (32, 128)]  # which fill the GPU with a few groups, whose K is whole
_STRIP_BYTES, _BUFFER_PADDING = 16 * 4, 8 * 4  # of a row of a warp's buffer in the epilogue
_MOST_UNMOVED = 768  # accumulators, over a lane of each warp
_MOST_STAGES, _LEAST_STAGES = 16, 3
_LEAST_TMA_ROWS = 64

# What one SM does in a microsecond.
_MULTIPLY_ADDS = 3.8e6
_INSTRUCTIONS = 1.6e5
_LEAST_STEP = 0.27  # microseconds, in which one warp waits for its reads and converts them


@dataclass(frozen=True)
class HopperConverting(ConvertingGemm):
    family, stage_alignment, joins_halves = "hopper", 1024, True

    @classmethod
    def possible_tiles(cls, operands: Operands) -> Tiles:
        if operands.epilogue.paired:
            return [(rows, columns) for rows, columns in _TILES if columns % 128 == 0]
        return [*_TILES, (256, 128)]

    @classmethod
    def default_tiles(cls, operands: Operands) -> Tiles:
        tiles = _DEFAULT_TILES + _UNSPLIT_TILES * operands.grouped
        return [tile for tile in tiles if tile in cls.possible_tiles(operands)]

    @property
    def strips(self) -> int:
        return 2 if self.operands.epilogue.paired or self.tile[1] == 256 else 1

    @property
    def enough_stages(self) -> int:
        return _MOST_STAGES

    @property
    def bytes_per_stage(self) -> int:
        return super().bytes_per_stage + 2 * sm90.BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        buffer = (8 if self.tile[0] > 128 else 16) * (self.strips * _STRIP_BYTES + _BUFFER_PADDING)
        buffers = self._result_bytes if self.stores_by_tma else self.warps * buffer
        return super().shared_bytes + buffers + self.warps * sm90.BARRIER_BYTES

    @cached_property
    def stores_by_tma(self) -> bool:
        """Then all of a tile's results wait in shared memory."""
        epilogue = self.operands.epilogue
        is_simple = len(epilogue.results) == len(epilogue.matrices) == 1
        is_simple &= epilogue.out_dtype.bits == 16 and not epilogue.whole_inputs
        has_room = _LEAST_STAGES * self.bytes_per_stage + self._result_bytes < HOPPER.shared_bytes
        return is_simple and has_room and self.tile[0] >= _LEAST_TMA_ROWS

    @property
    def _result_bytes(self) -> int:
        return prod(self.result_tile) * self.operands.out_dtype.size

    @property
    def atom(self) -> sm90.Atom:
        return sm90.Atom(self.tile[0], self.operands.dtype_a, self.operands.dtype_a, "R")

    @property
    def registers(self) -> sm90.Registers:
        return gather.registers(self.warps // 4, self.operands.gathers)

    @property
    def moves_registers(self) -> bool:
        """From the producer, which must then be a whole warpgroup."""
        is_tight = self.accumulators * self.warps >= _MOST_UNMOVED or self.operands.gathers
        return self.warps > 4 and is_tight

    def mma_microseconds(self, target: Target) -> float:
        converting = self.conversion_instructions / _INSTRUCTIONS
        return hypot(prod(self.tile) / _MULTIPLY_ADDS, converting, _LEAST_STEP)

    @cached_property
    def variant(self) -> Variant:
        gathers = self.operands.gathers
        own = {"a": TENSOR_MAP} | (gather.PARAMS if gathers else {})
        if self.stores_by_tma:
            own |= {"d_map": TENSOR_MAP, "has_d_map": INT}
        producers = 4 if self.moves_registers or gathers else 1
        if not self.operands.packed:
            own["b"] = TENSOR_MAP.array(self.operands.tensor_counts[1])
        return Variant(
            name=f"nk_gemm_sm90_{self.label}_s{self.stages}",
            template=TEMPLATE,
            traits=self,
            params=self.declare(own),
            threads=(self.warps + producers) * sm80.WARP_THREADS,
            shared_bytes=self.shared_bytes,
            build_seconds=0.6 + self.accumulators / 155,
            family=self.family,
            options=COMPILE_OPTIONS,
        )

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        a, (rows, columns) = views.a[0].data, self.result_tile
        own: dict[str, Argument] = launch.by_address("b", views.b)
        own |= {"a": sm90.slab_map(a, (min(rows, a.shape[-2]),)), "depth": a.shape[-1]}
        if not self.operands.packed:
            own["b"] = [
                TensorMap(x.data, (columns, self.tile[2]), is_streamed=True) for x in views.b
            ]
        if self.stores_by_tma:
            has_map = not views.c and tma_can_write(views.d[0])
            d_map = TensorMap(views.d[0], (rows, columns // self.warps)) if has_map else None
            own |= {"d_map": d_map, "has_d_map": has_map}
        launch.add_steps(program, self, views, splits, target, own | gather.arguments(views))
