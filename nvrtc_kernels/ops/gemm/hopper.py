"""The `hopper` GEMM kernel: its geometry and its limits."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod

from nvrtc_kernels.core.dtypes import FP64, INT32, DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.ops import hopper
from nvrtc_kernels.ops.gemm import hopper_launch
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.outcome import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.tiling import Operands, Scaling, Tiling, Views, require_known_cluster

# For each tile height, the widths whose sums fit in registers.
TILE_WIDTHS = {
    64: (64, 128, 192, 256),
    128: (64, 128, 192, 256),
    192: (64, 128, 192),
    256: (64, 128),
}
_WIDTHS_APART = 64  # a kernel may also run the widths down to the next
_WIDEST = 256
NARROW_WIDTHS = (16, 32)
_CONVERTING_WIDTHS = (*NARROW_WIDTHS, 64, 128)
_MOST_FP64_SUMS = 64  # for each thread

_MOST_DEFAULT_STAGES, _MOST_STAGES = 8, 16  # the second is for a kernel that narrows
_HALF_AN_SM_BYTES = 113 * 1024
_SWIZZLE_BYTES = 1024
_CHUNK_COLUMNS = 64
_CHUNK_REGISTERS = 16
_MOST_HELD_CHUNKS = 4
_WORKING_REGISTERS = 40  # for addresses and counters, beside the sums and the held chunks


@dataclass(frozen=True)
class HopperGemm(Tiling):
    """One way to launch a kernel. The template reads the attributes of the widest."""

    stages: int

    batch_axes = 2

    @property
    def config(self) -> GemmConfig:
        return GemmConfig(
            family="hopper",
            tile=self.tile,
            stages=self.stages,
            cluster=self.cluster,
            turned=self.operands.turned or None,
        )

    @property
    def variant(self) -> Variant:
        return _variant(self.widest)

    @cached_property
    def widest(self) -> "HopperGemm":
        if not self.narrows:
            return self
        tile_m, tile_n, depth = self.tile
        tile = tile_m, round_up(tile_n, _WIDTHS_APART), depth
        return replace(
            self,
            operands=replace(self.operands, turned=False),
            tile=tile,
            cluster=(1, 1),
            stages=_MOST_STAGES,
        )

    @cached_property
    def narrows(self) -> bool:
        """Then the width, cluster and stages are set at launch, and it takes all of shared memory.

        Not so the widest tile in a cluster, which large problems get: it would be slower to build.
        """
        operands = self.operands
        is_large = self.tile[1] == _WIDEST and self.cluster != (1, 1) and not operands.turned
        return operands.may_narrow and self.tile[2] == operands.step_depth and not is_large

    @property
    def turns(self) -> bool:
        return self.narrows and self.operands.may_turn

    @property
    def narrower_widths(self) -> range:
        # A row of results must start on 16 bytes, and the widest kernel would be slow to build.
        is_coarse = self.operands.out_dtype.size == 1 or self.tile[1] == _WIDEST
        step = 16 if is_coarse else 8
        least = max(self.tile[1] - _WIDTHS_APART, *NARROW_WIDTHS) + step
        return range(least, self.tile[1], step) if self.narrows else range(0)

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        hopper_launch.add_steps(program, self, views, splits, target)

    @property
    def can_split(self) -> bool:
        return not self.operands.grouped

    @cached_property
    def stores_directly(self) -> bool:
        return self.operands.stores_directly

    @property
    def mainloop(self) -> str:
        if self.operands.converts:
            return "converting"
        if self.operands.is_full_precision:
            return "fp64"
        return "promoting" if self.operands.promotes else "chained"

    @property
    def epilogue(self) -> str:
        return "direct" if self.stores_directly else "staged"

    @property
    def atom_columns(self) -> int:
        """When sums are promoted, one MMA's result must fit beside them."""
        width, room = self.tile[1], self._spare_registers
        parts = next((n for n in (1, 2) if width // n // 2 <= room), 3)
        return width // parts if self.operands.promotes else width

    @property
    def atom(self) -> hopper.Atom | None:
        operands = self.operands
        if operands.is_full_precision:
            return None
        major_a, major_b = (
            "K" if x else "MN" for x in (operands.a_is_k_major, operands.b_is_k_major)
        )
        a, source = (operands.dtype_b, "R") if operands.converts else (operands.dtype_a, "S")
        return hopper.Atom(self.atom_columns, a, operands.dtype_b, source, (major_a, major_b))

    @property
    def narrower_atoms(self) -> list[hopper.Atom]:
        return [self.atom._replace(columns=width) for width in self.narrower_widths if self.atom]

    @property
    def consumers(self) -> int:
        """Each has two strips of the tile if it is tall, or paired, or there is little to do."""
        strips, operands = self.tile[0] // hopper.MMA_ROWS, self.operands
        doubled = strips == 4 or operands.parts[0] > 1 or self.shares_its_sm
        return ceil_div(strips, 1 + doubled)

    @property
    def registers(self) -> hopper.Registers:
        return hopper.REGISTERS[self.consumers]

    @property
    def chunk_columns(self) -> int:
        return min(hopper.SLAB_ROW_BYTES // self.operands.out_dtype.size, _CHUNK_COLUMNS)

    @cached_property
    def has_short_steps(self) -> bool:
        """Its loop must do nothing else, or one warp could not issue it as fast as it runs."""
        return self.mainloop == "chained" and self.consumers == 1 and self.tile[1] <= 192

    @property
    def held_chunks(self) -> int:
        """How much of a finished tile waits in registers, to be stored under the next one."""
        if self.stores_directly or self.has_short_steps:
            return 0
        chunks = 2 * self.sums // prod(self.operands.parts) // self.chunk_columns
        room = self._spare_registers - _CHUNK_REGISTERS * self.operands.grouped
        room -= 2 * _CHUNK_REGISTERS * self.operands.outcome.reads_much
        if self.operands.promotes:  # for an MMA's result, and for scales that are read meanwhile
            room -= self.atom_columns // 2 + 2 * _CHUNK_REGISTERS
        most = _MOST_HELD_CHUNKS // (1 + self.operands.outcome.reads_much)
        return min(chunks, max(room, 0) // _CHUNK_REGISTERS, most)

    @property
    def clears_sums(self) -> bool:
        """After each tile, if its epilogue needs their registers."""
        outcome = self.operands.outcome
        return bool(outcome.inputs) or outcome.sum_dtype is INT32 or outcome.out_dtype is FP64

    @cached_property
    def shares_its_sm(self) -> bool:
        """With room for two, the next kernel starts to fetch while this one ends."""
        is_light = self.mainloop in ("chained", "promoting") and self.tile[0] < 256
        return self.operands.narrow and is_light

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
        return self.operand_tile_bytes + 2 * hopper.BARRIER_BYTES + scales

    @property
    def ring_bytes(self) -> int:
        if not self.narrows:
            return self.stages * self.operand_tile_bytes
        return HOPPER.shared_bytes - self.epilogue_bytes - _SWIZZLE_BYTES  # that is for barriers

    @property
    def epilogue_bytes(self) -> int:
        writers = 0 if self.stores_directly else self.consumers * hopper.WRITER_BYTES
        return writers + self._scale_bytes(Scaling.EACH_TILE)

    @property
    def shared_bytes(self) -> int:
        beside_each = self.stage_bytes - self.operand_tile_bytes
        return self.ring_bytes + self.stages * beside_each + self.epilogue_bytes

    @property
    def most_stages(self) -> int:
        if self.narrows:
            return min(self.ring_bytes // self.operand_tile_bytes, _MOST_STAGES)
        return (HOPPER.shared_bytes - self.epilogue_bytes) // self.stage_bytes

    @cached_property
    def one_wave_stages(self) -> int:
        """A ring that fills its room also takes the epilogue's, if no block has a second tile."""
        if not self.narrows or self.stages < self.most_stages:
            return self.stages
        return min((self.ring_bytes + self.epilogue_bytes) // self.operand_tile_bytes, _MOST_STAGES)

    @property
    def sums(self) -> int:
        return self.tile[0] * self.tile[1] // (self.consumers * hopper.WARPGROUP_THREADS)

    @property
    def _spare_registers(self) -> int:
        working = _WORKING_REGISTERS - 8 * (self.operands.promotes and self.consumers == 3)
        return self.registers.consumer - self.sums - working

    def _scale_bytes(self, when: Scaling) -> int:
        """Of a slot of the scales' ring, with its barriers."""
        group = self.operands.column_group
        words = self.tile[0] + round_up(ceil_div(self.tile[1], group) if group else 0, 2)
        return 4 * words + 2 * hopper.BARRIER_BYTES if self.operands.scaling is when else 0

    def _box(self, span: int, dtype: DType, k_major: bool) -> tuple[int, int]:
        return span if k_major else self.tile[2], hopper.SLAB_ROW_BYTES // dtype.size


def tile_shapes(operands: Operands) -> list[tuple[int, int]]:
    if operands.narrow:
        widths = _CONVERTING_WIDTHS if operands.converts else NARROW_WIDTHS
        shapes = [(m, n) for m in (64, 128, 256) for n in widths]
    else:
        shapes = [(m, n) for m, widths in TILE_WIDTHS.items() for n in widths]
    # A thread must hold both products' sums for the same elements of the result.
    if operands.parts[0] > 1:
        shapes = [(m, n) for m, n in shapes if m in (128, 256) and n <= 128]
    if operands.parts[1] > 1:
        shapes = [(m, n) for m, n in shapes if m < 256 and n in (128, 256)]
    if operands.is_full_precision:
        kernels = (HopperGemm(operands, shape, (1, 1), 0) for shape in shapes)
        fit = (each for each in kernels if each.sums <= _MOST_FP64_SUMS and each.consumers < 3)
        shapes = [(each.tile[0], each.tile[1]) for each in fit]
    return shapes


def configure(
    operands: Operands, tile: tuple[int, ...], cluster: tuple[int, ...], stages: int | None
) -> HopperGemm:
    """Refuses what the kernel cannot do, and fills shared memory if `stages` is unset."""
    shapes, bare = tile_shapes(operands), HopperGemm(operands, tile, cluster, stages=0)
    depths = [64, 128] if operands.dtype_a.size == 2 else [operands.step_depth]
    is_narrowed = tile[1] in bare.widest.narrower_widths
    if (bare.widest.tile if is_narrowed else tile)[:2] not in shapes or tile[2] not in depths:
        listed = ", ".join(f"{m}x{n}" for m, n in shapes)
        narrower = (
            f" With K = {depths[0]}, N may be any smaller multiple of 16 above 32, and of 8 below "
            "192 unless the result has 8 bits."
        )
        raise SpecError(
            f"tile is {tile}, which has no kernel for these operands. Use K in {depths}, and M x N "
            f"in {listed}." + narrower * operands.may_narrow
        )
    if operands.turned and not bare.turns:
        raise SpecError(f"tile is {tile}, which cannot be turned. Use K = {depths[0]}.")
    if operands.narrow and cluster != (1, 1):
        raise SpecError(f"cluster is {cluster}. With tile {tile} here, leave it out.")
    require_known_cluster(cluster)
    if (most := bare.most_stages) < 2:  # a slot is released only once the next one is in use
        raise SpecError(f"tile is {tile}, and shared memory cannot hold two. Use a smaller one.")
    if stages and stages > most:
        raise SpecError(
            f"stages is {stages}, too many for shared memory with tile {tile}. Use at most {most}."
        )
    enough = most if bare.narrows else _MOST_DEFAULT_STAGES
    if bare.shares_its_sm:
        enough = (_HALF_AN_SM_BYTES - bare.epilogue_bytes) // bare.stage_bytes
    return replace(bare, stages=stages or min(most, enough))


@cache
def _variant(kernel: HopperGemm) -> Variant:
    return Variant(
        name=f"nk_gemm_{kernel.label}" + f"_s{kernel.stages}" * (not kernel.narrows),
        template="gemm_hopper.cu.jinja",
        traits=kernel,
        params=hopper_launch.declare(kernel),
        threads=(1 + kernel.consumers) * hopper.WARPGROUP_THREADS,
        shared_bytes=kernel.shared_bytes,
        cluster=(prod(kernel.cluster), 1, 1),
        build_seconds=0.15 + kernel.sums / 155 + 0.15 * kernel.narrows,
        family="hopper",
        sums="fast" if kernel.operands.fast else "accurate",
        options=COMPILE_OPTIONS,
        blocks_per_sm=1 + kernel.shares_its_sm,
    )
