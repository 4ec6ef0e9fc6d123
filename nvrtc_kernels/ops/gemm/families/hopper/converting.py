"""The `hopper` family's kernels that convert their weights on load."""

from dataclasses import dataclass
from functools import cache, cached_property
from math import hypot, prod

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, TENSOR_MAP
from nvrtc_kernels.core.program import Argument, Program, TensorMap, tma_can_write
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.core.weight_formats import Encoding
from nvrtc_kernels.ops.arch import sm80, sm90
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.converting import TEMPLATE, ConvertingGemm, Tiles
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS, Epilogue
from nvrtc_kernels.ops.gemm.families.hopper import gather
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.kernel import Views
from nvrtc_kernels.ops.gemm.paths import Operands
from nvrtc_kernels.ops.weights.layout import Layout

# Above which the weights are dequantised ahead: in general, and if the tall tiles can run.
_MOST_ROWS, _MOST_TALL_ROWS = 1536, 8192

_TILES = [(rows, columns) for columns in (64, 128, 192, 256) for rows in (16, 32, 64, 96, 128)]
_DEFAULT_TILES = [(rows, columns) for rows in (16, 64, 128) for columns in (128, 192, 256)]
_DEFAULT_TILES += [(32, 256), (96, 192), (96, 256)]
_TALL_TILES = [(160, 192), (160, 256)]
_UNSPLIT_TILES = [(16, 64), (32, 128)]  # which fill the GPU with a few groups, whose K is whole
_STRIP_BYTES, _BUFFER_PADDING = 16 * 4, 8 * 4  # of a row of a warp's buffer in the epilogue
_MOST_UNMOVED = 768  # accumulators, over a lane of each warp
_MOST_STAGES, _LEAST_STAGES = 16, 3
_LEAST_TMA_ROWS = 64

# What one SM does in a microsecond.
_MULTIPLY_ADDS = 3.8e6
_INSTRUCTIONS = 1.6e5
_LEAST_STEP = 0.27  # microseconds, in which one warp waits for its reads and converts them


def most_rows(spec: GemmFields) -> int:
    """Of a call whose weights are converted on load by default."""
    is_tall = _suits_tall_tiles(spec._scheme and spec._scheme.layout, spec._epilogue)
    return _MOST_TALL_ROWS if is_tall else _MOST_ROWS


def _suits_tall_tiles(packed: Layout | None, epilogue: Epilogue) -> bool:
    """They have room for three stages only in 4 bits, and need TMA's stores to pay."""
    return packed is not None and packed.encoding is not Encoding.INT8 and _suits_tma(epilogue)


def _suits_tma(epilogue: Epilogue) -> bool:
    is_one_matrix = len(epilogue.results) == len(epilogue.matrices) == 1
    return is_one_matrix and epilogue.out_dtype.bits == 16 and not epilogue.whole_inputs


@dataclass(frozen=True)
class HopperConverting(ConvertingGemm):
    family, stage_alignment, most_joined_splits = "hopper", 1024, 2

    @classmethod
    def possible_tiles(cls, operands: Operands) -> Tiles:
        tiles = _TILES + _TALL_TILES * (not operands.grouped)
        return [tile for tile in tiles if not (operands.epilogue.paired and tile[1] % 128)]

    @classmethod
    def default_tiles(cls, operands: Operands) -> Tiles:
        tiles = _DEFAULT_TILES + _UNSPLIT_TILES * operands.grouped
        tiles += _TALL_TILES * _suits_tall_tiles(operands.packed, operands.epilogue)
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
        buffers = max(self._stored_bytes(self.stored_rows), self.warps * buffer)
        return super().shared_bytes + buffers + self.warps * sm90.BARRIER_BYTES

    @property
    def stores_by_tma(self) -> bool:
        return self.stored_rows > 0

    @cached_property
    def stored_rows(self) -> int:
        """That TMA stores at a time: all of the tile's if there is room, or else half, or none."""
        rows, room = self.tile[0], HOPPER.shared_bytes - _LEAST_STAGES * self.bytes_per_stage
        if rows < _LEAST_TMA_ROWS or not _suits_tma(self.operands.epilogue):
            return 0
        return next((n for n in (rows, rows // 2) if self._stored_bytes(n) < room), 0)

    def _stored_bytes(self, rows: int) -> int:
        return rows * self.result_tile[1] * self.operands.out_dtype.size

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
        return _variant(self.compiled)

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
            box = self.stored_rows, columns // self.warps
            own |= {"d_map": TensorMap(views.d[0], box) if has_map else None, "has_d_map": has_map}
        launch.add_steps(program, self, views, splits, target, own | gather.arguments(views))


@cache
def _variant(kernel: HopperConverting) -> Variant:
    gathers = kernel.operands.gathers
    own = {"a": TENSOR_MAP} | (gather.PARAMS if gathers else {})
    if kernel.stores_by_tma:
        own |= {"d_map": TENSOR_MAP, "has_d_map": INT}
    producers = 4 if kernel.moves_registers or gathers else 1
    if not kernel.operands.packed:
        own["b"] = TENSOR_MAP.array(kernel.operands.tensor_counts[1])
    return Variant(
        name=f"nk_gemm_sm90_{kernel.label}_s{kernel.stages}",
        template=TEMPLATE,
        traits=kernel,
        params=kernel.declare(own),
        threads=(kernel.warps + producers) * sm80.WARP_THREADS,
        shared_bytes=kernel.shared_bytes,
        build_seconds=0.6 + kernel.accumulators / 155,
        family=kernel.family,
        options=COMPILE_OPTIONS,
    )
