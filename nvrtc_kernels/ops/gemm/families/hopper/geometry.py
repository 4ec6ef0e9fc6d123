"""A `hopper` kernel's geometry: its warpgroups, registers and shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

from nvrtc_kernels.core.dtypes import FP32, FP64, INT32, INT64, DType
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.gemm.families.hopper import gather
from nvrtc_kernels.ops.gemm.kernel import GemmKernel, TileGrid, is_tall
from nvrtc_kernels.ops.gemm.paths import Operands, Scaling, SwapAB
from nvrtc_kernels.ops.gemm.shapes import Groups

_WIDTHS_APART = 64  # a kernel may also run the widths down to the next
_WIDTH_STEP, _WIDEST_STEP = 16, 32  # between its widths, each of which adds to its build time
_WIDEST = 256
SKINNY_WIDTHS = (16, 32)
WARP_ROWS = sm90.MMA_ROWS // 4
_MOST_STAGES = 16
_SWIZZLE_BYTES = 1024
_CHUNK_COLUMNS, _DIRECT_COLUMNS = 64, 32  # that an epilogue takes at a time
_CHUNK_REGISTERS = 16
_MOST_HELD_CHUNKS = 4
_WORKING_REGISTERS = 40  # for addresses and counters, beside accumulators and held chunks
_NEIGHBOURS = 4


def stores_directly(operands: Operands) -> bool:
    epilogue = operands.epilogue
    is_wide = epilogue.acc_dtype is INT64 or any(x.dtype is FP64 for x in epilogue.matrices)
    return operands.is_skinny or operands.is_full_precision or is_wide


def chunk_columns(dtype: DType) -> int:
    return min(sm90.SLAB_ROW_BYTES // dtype.size, _CHUNK_COLUMNS)


def allows_runtime_width(operands: Operands) -> bool:
    """Whether a kernel can run at less than its width, so that tiles fill a wave."""
    is_plain = not (stores_directly(operands) or operands.grouped or operands.epilogue.paired)
    is_plain &= not (operands.epilogue.reductions or operands.pingpong)
    is_k_major = operands.a_is_k_major and operands.b_is_k_major
    return is_plain and is_k_major and operands.dtype_a.bits == 16


@dataclass(frozen=True)
class Geometry(GemmKernel):
    """The template reads the attributes of `compiled`."""

    stages: int
    extra_width: int = 0  # that a config asks for, between those that the usual kernel has

    @cached_property
    def compiled(self) -> Self:
        if not self.has_runtime_width:
            return super().compiled
        tile_m, tile_n, depth = self.tile
        tile = tile_m, round_up(tile_n, _WIDTHS_APART), depth
        operands = replace(self.operands, swap_ab=SwapAB.NO)
        usual = type(self)(operands, tile, (1, 1), _MOST_STAGES)
        is_usual = tile_n in (*usual.narrower_widths, tile[1])
        return usual if is_usual else replace(usual, extra_width=tile_n)

    @cached_property
    def allows_runtime_width(self) -> bool:
        return allows_runtime_width(self.operands)

    @cached_property
    def has_runtime_width(self) -> bool:
        """Then the width, cluster and stages are set at launch, and it takes all of shared memory.

        Not so the widest tile in a cluster, which large problems get: it would be slower to build.
        """
        is_large = self.tile[1] == _WIDEST and self.cluster != (1, 1)
        is_fixed = is_large and not self.operands.swaps_at_launch
        is_fixed |= self.tile[2] != self.operands.step_depth
        return self.allows_runtime_width and not is_fixed

    @property
    def can_swap_ab(self) -> bool:
        return self.has_runtime_width and self.operands.epilogue.allows_swap_ab

    @property
    def writes_any_view(self) -> bool:
        return not self.operands.swaps_at_launch

    @property
    def can_rasterize_along_n(self) -> bool:
        return self.has_runtime_width and self.cluster == (1, 1)

    def swizzle_rows(self, grid: TileGrid, target: Target) -> int:
        """Small tiles wait for L2, which merges neighbouring blocks' requests for one line.
        That matters most for the operand that few blocks read, since it comes from memory."""
        if self.can_rasterize_along_n and is_tall(*grid):
            return 1
        is_one_wave = prod(grid) <= self.resident_clusters(target)
        is_ragged = grid[0] > 2 * _NEIGHBOURS and grid[0] % _NEIGHBOURS
        if self.has_short_steps and is_one_wave and is_ragged:
            return _NEIGHBOURS
        return super().swizzle_rows(grid, target)

    @property
    def possible_widths(self) -> range:
        """Below its own. A row of results, or of an input, must start on 16 bytes."""
        epilogue = self.operands.epilogue
        dtypes = [x.dtype for x in epilogue.matrices] + [x.dtype for x in epilogue.whole_inputs]
        step = 16 if any(dtype.bits == 8 for dtype in dtypes) else 8
        least = max(self.tile[1] - _WIDTHS_APART, *SKINNY_WIDTHS) + step
        return range(least, self.tile[1], step) if self.has_runtime_width else range(0)

    @property
    def narrower_widths(self) -> list[int]:
        """Those that it is built with."""
        if self.extra_width:
            return [self.extra_width]
        step = _WIDEST_STEP if self.tile[1] == _WIDEST else _WIDTH_STEP
        return [n for n in self.possible_widths if n % step == 0]

    @cached_property
    def stores_directly(self) -> bool:
        return stores_directly(self.operands)

    @property
    def mainloop(self) -> str:
        if self.operands.is_full_precision:
            return "fp64"
        return "promoting" if self.operands.promotes else "chained"

    @property
    def epilogue_kind(self) -> str:
        return "direct" if self.stores_directly else "staged"

    @property
    def atom_columns(self) -> int:
        """When accumulators are promoted, one MMA's result must fit beside them."""
        width, room = self.tile[1], self._spare_registers
        slices = next((n for n in (1, 2) if width // n // 2 <= room), 3)
        return width // slices if self.operands.promotes else width

    @property
    def atom(self) -> sm90.Atom | None:
        operands = self.operands
        if operands.is_full_precision:
            return None
        majors = "K" if operands.a_is_k_major else "MN", "K" if operands.b_is_k_major else "MN"
        return sm90.Atom(self.atom_columns, operands.dtype_a, operands.dtype_b, "S", majors)

    @property
    def narrower_atoms(self) -> list[sm90.Atom]:
        return [self.atom._replace(columns=width) for width in self.narrower_widths if self.atom]

    @property
    def consumers(self) -> int:
        """Of one tile. Each has two strips if it is tall or paired, or there is little to do."""
        strips, operands = self.tile[0] // sm90.MMA_ROWS, self.operands
        doubled = strips == 4 or operands.tensor_counts[0] > 1 or self.shares_its_sm
        return ceil_div(strips, 1 + (doubled or operands.pingpong))

    @property
    def consumers_in_block(self) -> int:
        return self.consumers * (1 + self.operands.pingpong)

    @property
    def registers(self) -> sm90.Registers:
        return gather.registers(self.consumers_in_block, self.operands.gathers)

    @cached_property
    def stages_inputs(self) -> bool:
        """A transposed kernel would need their columns, where the caller gives it dense rows."""
        epilogue = self.operands.epilogue
        return bool(epilogue.whole_inputs) and not (self.stores_directly or epilogue.transposed)

    @property
    def slabs_per_stage(self) -> int:
        """Of those inputs, at its narrowest."""
        narrowest = min(self.narrower_widths, default=self.tile[1])
        room = replace(self, tile=(self.tile[0], narrowest, self.tile[2])).operand_tile_bytes
        return room // (self.result_tile[0] * sm90.SLAB_ROW_BYTES)

    @property
    def reduced_block(self) -> tuple[int, int]:
        most = _DIRECT_COLUMNS if self.stores_directly else _CHUNK_COLUMNS
        return WARP_ROWS, min(most, self.result_tile[1])

    @cached_property
    def has_short_steps(self) -> bool:
        """Its loop must do nothing else, or one warp could not issue it as fast as it runs."""
        return self.mainloop == "chained" and self.consumers == 1 and self.tile[1] <= 192

    @property
    def held_chunks(self) -> int:
        """How much of a finished tile waits in registers, to be stored under the next one."""
        operands = self.operands
        if self.stores_directly or self.has_short_steps or not operands.epilogue.matrices:
            return 0
        results = self.accumulators // prod(operands.tensor_counts)
        chunks = 2 * results // chunk_columns(operands.out_dtype)
        room = self._spare_registers - _CHUNK_REGISTERS * (operands.groups is not Groups.NONE)
        room -= _CHUNK_REGISTERS * (2 * self._reads_much + len(operands.epilogue.reductions))
        if operands.promotes:  # for an MMA's result, and for scales that are read meanwhile
            room -= self.atom_columns // 2 + 2 * _CHUNK_REGISTERS
        most = _MOST_HELD_CHUNKS // (1 + self._reads_much)
        return min(chunks, max(room, 0) // _CHUNK_REGISTERS, most)

    @property
    def clears_accumulators(self) -> bool:
        """After each tile, if its epilogue needs their registers."""
        epilogue = self.operands.epilogue
        is_wide = epilogue.accumulator_dtype is INT32 or epilogue.out_dtype is FP64
        return bool(epilogue.inputs or epilogue.results[1:]) or is_wide or self.operands.interleaved

    @cached_property
    def shares_its_sm(self) -> bool:
        """With room for two, the next kernel starts to fetch while this one ends."""
        is_light = self.mainloop in ("chained", "promoting") and self.tile[0] < 256
        return self.operands.is_skinny and is_light

    @cached_property
    def most_joined_splits(self) -> int:
        """Wider tiles gain nothing from a join, and this one nothing from 2 splits or from 8."""
        is_plain = self.mainloop == "chained" and self.operands.epilogue.accumulator_dtype is FP32
        return 4 if is_plain and self.shares_its_sm and self.tile[1] == SKINNY_WIDTHS[0] else 1

    @cached_property
    def boxes(self) -> list[tuple[int, int]]:
        """With which A, and B, is loaded."""
        operands, (rows, columns) = self.operands, self.result_tile
        return [
            self._box(rows, operands.dtype_a, operands.a_is_k_major),
            self._box(columns, operands.dtype_b, operands.b_is_k_major),
        ]

    @cached_property
    def trims(self) -> tuple[bool, bool]:
        """Whether the last tile of A, and of B, is loaded with a box of just its own rows."""
        operands = self.operands
        return operands.a_is_k_major and not operands.grouped, operands.b_is_k_major

    @property
    def stage_bytes(self) -> int:
        scales = self._scale_bytes(Scaling.EACH_STEP)
        return self.operand_tile_bytes + 2 * sm90.BARRIER_BYTES + scales

    @property
    def pipeline_bytes(self) -> int:
        if not self.has_runtime_width:
            return self.stages * self.operand_tile_bytes
        return HOPPER.shared_bytes - self.epilogue_bytes - _SWIZZLE_BYTES  # that is for barriers

    @property
    def epilogue_bytes(self) -> int:
        writers = 0 if self.stores_directly else self.consumers_in_block * sm90.WRITER_BYTES
        return writers + self._scale_bytes(Scaling.EACH_TILE)

    @property
    def shared_bytes(self) -> int:
        beside_each = self.stage_bytes - self.operand_tile_bytes
        return (
            self.pipeline_bytes + self.stages * beside_each + self.epilogue_bytes + self._join_bytes
        )

    @property
    def most_stages(self) -> int:
        if self.has_runtime_width:
            return min(self.pipeline_bytes // self.operand_tile_bytes, _MOST_STAGES)
        return (HOPPER.shared_bytes - self.epilogue_bytes) // self.stage_bytes

    @cached_property
    def one_wave_stages(self) -> int:
        """A full pipeline also takes the epilogue's room, if no block has a second tile."""
        if not self.has_runtime_width or self.stages < self.most_stages:
            return self.stages
        room = self.pipeline_bytes + self.epilogue_bytes
        return min(room // self.operand_tile_bytes, _MOST_STAGES)

    @property
    def accumulators(self) -> int:
        """For each thread."""
        return self.tile[0] * self.tile[1] // (self.consumers * sm90.WARPGROUP_THREADS)

    @property
    def _join_bytes(self) -> int:
        """A barrier for each consumer warp."""
        return (self.most_joined_splits > 1) * 4 * sm90.BARRIER_BYTES

    @property
    def _reads_much(self) -> bool:
        """More than one vector from global memory, all of which the compiler loads at once."""
        inputs, staged = self.operands.epilogue.inputs, self.staged_params
        read = (used.axes or () for param, used in inputs if param not in staged)
        return sum(axis != "g" for axes in read for axis in axes) > 1

    @property
    def _spare_registers(self) -> int:
        working = _WORKING_REGISTERS - 8 * (self.operands.promotes and self.consumers == 3)
        return self.registers.consumer - self.accumulators - working

    def _scale_bytes(self, when: Scaling) -> int:
        """Of a stage of the scales' pipeline, with its barriers."""
        words = self.tile[0] + round_up(ceil_div(self.tile[1], self.operands.column_group), 2)
        return 4 * words + 2 * sm90.BARRIER_BYTES if self.operands.scaling is when else 0

    def _box(self, span: int, dtype: DType, k_major: bool) -> tuple[int, int]:
        return span if k_major else self.tile[2], sm90.SLAB_ROW_BYTES // dtype.size
