"""The `hopper` attention kernel: its geometry and its limits."""

from dataclasses import dataclass, replace

from nvrtc_kernels.core.dtypes import E4M3
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.ops import hopper
from nvrtc_kernels.ops.attention.kernel import WORK_BYTES, AttentionKernel, Operands

TILE_QUERIES = (64, 128, 192)
TILE_KEYS = tuple(range(32, 257, 16))

_MOST_DEFAULT_STAGES, _MOST_DEFAULT_FP8_STAGES = 6, 8
_STREAMING_STAGES, _LARGE_STAGE_BYTES = 4, 2**15  # more in flight only slow memory down
_WORKING_REGISTERS = 32  # for addresses and the softmax, beside the MMAs' operands
_REGISTER_MARGIN = 16
_STORING_MARGINS = {1: 32, 2: 16, 4: 24}  # by the size of a result's element
_LEAN_PRODUCER = hopper.Registers(24, 240)
_GATHERING_REGISTERS = {1: hopper.Registers(128, 248), 2: hopper.Registers(72, 216)}
_LEAN_GATHERER = hopper.Registers(56, 224)  # beside two consumers of the widest values
_QUEUE_SLOTS = 4
_STAGING_SLOTS = 2


@dataclass(frozen=True)
class HopperAttention(AttentionKernel):
    """One kernel. The template reads these attributes."""

    @property
    def threads(self) -> int:
        return (self.producers + self.consumers) * hopper.WARPGROUP_THREADS

    @property
    def loaders(self) -> int:
        """Warps that take turns, where a tile is more than one thread can keep up with."""
        return 1 if self.operands.source == "boxed" else min(self.stages, 4 * self.producers - 1)

    @property
    def producers(self) -> int:
        """Warpgroups. Three warps could not gather as fast as a lone consumer drains."""
        return 2 if self.operands.source == "gathered" and self.consumers == 1 else 1

    @property
    def reads_ahead(self) -> bool:
        """Into L2, while it waits for the planner."""
        return self.reads_keys_once and self.operands.source != "gathered"

    @property
    def mainloop(self) -> str:
        return "fp8" if self.operands.is_fp8 else "overlapped"

    @property
    def promotes_scores(self) -> bool:
        """Over more channels, the FP8 MMA's truncated sum would show in the stats."""
        return self.operands.is_fp8 and self.operands.depth_qk > 192

    @property
    def part_width(self) -> int:
        """The columns of one P @ V. To be promoted, they must fit beside the sums."""
        width = self.operands.width_v
        if not self.operands.promotes:
            return width
        room = hopper.REGISTERS[self.consumers].consumer - _REGISTER_MARGIN
        room -= _WORKING_REGISTERS * (width > 128)
        if width + self.tile[1] // 8 <= room:
            return width
        return 32 if width % 64 else 64

    @property
    def turn_length(self) -> int:
        """In FP8, a thread's exponentials before the next consumer may start. Found by timing."""
        eighths = 3 if self.operands.width_v < 128 else 2 * self.operands.promotes
        return self.tile[1] // 16 * (4 if self.consumers == 2 else eighths)

    @property
    def consumers(self) -> int:
        return self.strips

    @property
    def registers(self) -> hopper.Registers:
        needed = self._needed_registers + self.queries_in_registers * self.operands.depth_qk // 4
        usual = self._usual_registers
        return self._most_registers if needed + self._margin > usual.consumer else usual

    @property
    def fits_registers(self) -> bool:
        return self._needed_registers <= self.registers.consumer

    @property
    def may_spill(self) -> bool:
        operands, spare = self.operands, self.registers.consumer - self._needed_registers
        is_plain = operands.modifiers.label in ([], ["sink"]) and not operands.is_planned
        if self.consumers == 3 and (self.promotes_scores or not is_plain):
            return True
        if self.consumers == 3 and operands.is_fp8:
            return operands.bias is not None or (operands.window and spare < _REGISTER_MARGIN)
        if self.consumers == 3:
            return operands.depth_qk > 128
        if self.promotes_scores and operands.width_v > 192:
            return self.tile[1] > 96
        if operands.is_fp8 and operands.width_v == 256:
            return self.tile[1] > (128 if operands.promotes else 96)
        return spare < self._margin

    @property
    def queries_in_registers(self) -> bool:
        """Then Q @ K reads a third less shared memory."""
        room = self._most_registers.consumer
        needed = self._needed_registers + self.operands.depth_qk // 4
        operands = self.operands
        reads = self.functors.reads_by_key or any(self.functors.split_mask.terms.values())
        crowded = operands.bias or operands.width_v == 256 or reads
        return not crowded and not operands.is_fp8 and needed + self._margin <= room

    @property
    def score_atom(self) -> hopper.Atom:
        source = "R" if self.queries_in_registers else "S"
        return hopper.Atom(self.tile[1], self.operands.dtype, self.operands.dtype_kv, source)

    @property
    def half_score_atom(self) -> hopper.Atom:
        return hopper.Atom(self.tile[1] // 2, self.operands.dtype, self.operands.dtype_kv, "S")

    @property
    def value_atom(self) -> hopper.Atom:
        weights = E4M3 if self.operands.is_fp8 else self.operands.dtype
        return hopper.Atom(self.part_width, weights, self.operands.dtype_kv, "R", ("K", "MN"))

    @property
    def staged_bytes(self) -> int:
        return self.tile[0] * self.tile[1] * self.staged.size if self.staged else 0

    @property
    def stage_bytes(self) -> int:
        keys = self.tile[1] * self._row_bytes(self.operands.depth_qk)
        rows, columns = self.value_tile
        return max(keys, rows * self._row_bytes(columns)) + 2 * hopper.BARRIER_BYTES

    @property
    def value_tile(self) -> tuple[int, int]:
        """As it lies in memory."""
        keys, width = self.tile[1], self.operands.width_v
        return (width, keys) if self.operands.is_fp8 else (keys, width)

    @property
    def shared_bytes(self) -> int:
        queries = self.tile[0] * self._row_bytes(self.operands.depth_qk)
        others = _STAGING_SLOTS * self.staged_bytes + _QUEUE_SLOTS * WORK_BYTES
        barriers = 2 * (self.consumers + _STAGING_SLOTS + _QUEUE_SLOTS) + 1
        return self.stages * self.stage_bytes + queries + others + barriers * hopper.BARRIER_BYTES

    @property
    def _needed_registers(self) -> int:
        """For the scores, their rounded weights, the output's sums, and what is read directly."""
        scores = self.tile[1] // 2
        direct = scores if self.functors.reads_by_key else 0
        weights = 0 if self.operands.is_fp8 else scores // 2  # in FP8 they replace the scores
        return scores + weights + self.operands.width_v // 2 + direct + _WORKING_REGISTERS

    @property
    def _most_registers(self) -> hopper.Registers:
        """A lean producer has too few to stage a bias, follow a plan, or fill rows with fp32."""
        is_busy = self.staged or self.operands.is_planned or self.operands.out_dtype.size == 4
        can_be_lean = self.consumers == 2 and not is_busy
        return _LEAN_PRODUCER if can_be_lean else self._usual_registers

    @property
    def _usual_registers(self) -> hopper.Registers:
        if self.operands.source != "gathered":
            return hopper.REGISTERS[self.consumers]
        if self.consumers == 2 and self.operands.width_v == 256:
            return _LEAN_GATHERER
        return (hopper.REGISTERS | _GATHERING_REGISTERS)[self.consumers]

    @property
    def _margin(self) -> int:
        """A 16-bit kernel stores a result while it holds the next scores."""
        if self.operands.is_fp8 or self.staged:  # a staged bias leaves no smaller tile to take
            return _REGISTER_MARGIN
        return _STORING_MARGINS[self.operands.out_dtype.size]


def configure(operands: Operands, tile: tuple[int, ...], stages: int | None) -> HopperAttention:
    """Refuses what the kernel cannot do, and fills shared memory if `stages` is unset."""
    if tile[0] not in TILE_QUERIES or tile[1] not in TILE_KEYS:
        raise SpecError(
            f"tile is {tile}, which has no kernel. Use queries in {TILE_QUERIES}, and a multiple "
            f"of 16 keys from {TILE_KEYS[0]} to {TILE_KEYS[-1]}."
        )
    if operands.is_fp8 and tile[1] % 32:
        raise SpecError(f"tile is {tile}. In FP8, use a multiple of 32 keys.")
    bare = HopperAttention(operands, tile, stages=0)
    if bare.staged and tile[1] * bare.staged.size % hopper.SLAB_ROW_BYTES:
        multiple = hopper.SLAB_ROW_BYTES // bare.staged.size
        raise SpecError(f"tile is {tile}. With this bias, use a multiple of {multiple} keys.")
    most = (HOPPER.shared_bytes - bare.shared_bytes) // bare.stage_bytes
    bare.require_room(bare.fits_registers, stages, most)
    enough = _MOST_DEFAULT_FP8_STAGES if operands.is_fp8 else _MOST_DEFAULT_STAGES
    if bare.reads_ahead and bare.stage_bytes >= _LARGE_STAGE_BYTES:
        enough = _STREAMING_STAGES
    return replace(bare, stages=stages or min(most, enough))
