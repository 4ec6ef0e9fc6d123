"""The `hopper` family: persistent, warp-specialised attention on TMA and wgmma."""

from dataclasses import dataclass, replace
from typing import Self

from nvrtc_kernels.core.dtypes import E4M3, FP32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.params import TENSOR_MAP
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.attention.forward.kernel import (
    WORK_BYTES,
    AttentionKernel,
    KvLoad,
    Operands,
    Path,
)
from nvrtc_kernels.ops.attention.tiling import Tiling

TILE_QUERIES = (64, 128, 192)
TILE_KEYS = tuple(range(32, 257, 16))

_MOST_DEFAULT_STAGES, _MOST_DEFAULT_FP8_STAGES = 6, 8
_STREAMING_STAGES, _LARGE_STAGE_BYTES = 4, 2**15  # more in flight only slow memory down
_WORKING_REGISTERS = 32  # for addresses and the softmax, beside the MMAs' operands
_REGISTER_MARGIN = 16
_STORING_MARGINS = {1: 32, 2: 16, 4: 24}  # by the size of a result's element
_LEAN_PRODUCER = sm90.Registers(24, 240)
_CP_ASYNC_REGISTERS = {1: sm90.Registers(128, 248), 2: sm90.Registers(72, 216)}
_LEAN_CP_ASYNC = sm90.Registers(56, 224)  # beside two consumers of the widest values
_QUEUE_STAGES = 4
_BIAS_STAGES = 2
_SMALL_TILE, _SMALL_REGISTERS, _SMALL_SPEED = (64, 64), sm90.Registers(32, 128), 1.07
_THIRD_CONSUMER_GAIN = 0.055  # at a head size of 128, in 16 bits


@dataclass(frozen=True)
class HopperAttention(AttentionKernel):
    family, arch, only_on, priority = "hopper", "sm90", HOPPER, 1
    has_tma = has_fp8_mma = True
    query_params = {"q": TENSOR_MAP}  # noqa: RUF012
    least_default_stages = 4  # two each of K and V

    @classmethod
    def for_wide_heads(cls) -> type[AttentionKernel]:
        return WideHopperAttention

    @classmethod
    def default_tiles(cls, operands: Operands) -> dict[int, tuple[int, ...]]:
        keys = (128, 96, 64, 32)
        if operands.is_split_kv:
            return {64: keys, 128: keys}
        small = {64: (64,)} if cls(operands, _SMALL_TILE, stages=0).blocks_per_sm > 1 else {}
        return {128: keys, 192: (128, 96, 80)} | small

    @classmethod
    def configure(
        cls, operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
    ) -> Self:
        cls.require_tile(tile, TILE_QUERIES, TILE_KEYS)
        if operands.is_fp8 and tile[1] % 32:
            raise SpecError(f"tile is {tile}. In FP8, use a multiple of 32 keys.")
        bare = cls(operands, tile, stages=0)
        if bare.staged and tile[1] * bare.staged.size % sm90.SLAB_ROW_BYTES:
            multiple = sm90.SLAB_ROW_BYTES // bare.staged.size
            raise SpecError(f"tile is {tile}. With this bias, use a multiple of {multiple} keys.")
        most = (HOPPER.shared_bytes - bare.shared_bytes) // bare.stage_bytes
        bare.require_room(bare.fits_registers, stages, most)
        enough = _MOST_DEFAULT_FP8_STAGES if operands.is_fp8 else _MOST_DEFAULT_STAGES
        if bare.prefetches_kv and bare.stage_bytes >= _LARGE_STAGE_BYTES:
            enough = _STREAMING_STAGES
        return replace(bare, stages=stages or min(most, enough))

    @property
    def speed(self) -> float:
        """A third consumer hides more of the softmax, which matters more for smaller heads."""
        operands = self.operands
        if self.blocks_per_sm > 1:
            return _SMALL_SPEED
        head_bytes = (operands.head_dim_qk + operands.head_dim_v) * operands.dtype.size
        return 1 + _THIRD_CONSUMER_GAIN * (512 / max(head_bytes, 256)) ** 2 * (self.strips == 3)

    def busiest_tiles(self, waves: float) -> int:
        """Blocks that can share an SM crowd onto some, once there is more than one for each."""
        tiles = super().busiest_tiles(waves)
        return round_up(tiles, self.blocks_per_sm) if tiles > 1 else tiles

    def query_arguments(self, q: Tensor, tiling: Tiling) -> dict[str, Argument]:
        if self.operands.is_split_kv:
            box = tiling.box_queries, tiling.group
            return {"q": sm90.slab_map(q.permuted((0, 2, 1, 3)), box)}
        return {"q": sm90.slab_map(q, (sm90.MMA_ROWS,))}

    @property
    def threads(self) -> int:
        return (self.producers + self.consumers) * sm90.WARPGROUP_THREADS

    @property
    def blocks_per_sm(self) -> int:
        """With short sequences of small heads, three blocks hide each other's starts and ends."""
        operands = self.operands
        is_small = self.tile == _SMALL_TILE and max(operands.head_dim_qk, operands.head_dim_v) <= 64
        return 3 if is_small and self._is_plain and not operands.is_split_kv else 1

    @property
    def has_steady_steps(self) -> bool:
        """A second loop takes time to build, and gains only if the plain softmax sets the pace."""
        is_busy = self.consumers * self.blocks_per_sm > 1
        return self._is_plain and is_busy and self.operands.head_dim_v <= 128

    @property
    def loaders(self) -> int:
        """Several warps, where a tile is more than one thread can keep up with."""
        is_simple = self.operands.kv_load is KvLoad.TMA
        return 1 if is_simple else min(self.stages, 4 * self.producers - 1)

    @property
    def producers(self) -> int:
        """Warpgroups. Three warps could not copy as fast as a lone consumer drains."""
        return 2 if self.operands.kv_load is KvLoad.CP_ASYNC and self.consumers == 1 else 1

    @property
    def prefetches_kv(self) -> bool:
        return self.reads_keys_once and self.operands.kv_load is not KvLoad.CP_ASYNC

    @property
    def mainloop(self) -> str:
        return "fp8" if self.operands.is_fp8 else "overlapped"

    @property
    def promotes_scores(self) -> bool:
        """Over more channels, the FP8 MMA's truncated sum would show in the stats."""
        return self.operands.is_fp8 and self.operands.head_dim_qk > 192

    @property
    def partial_width(self) -> int:
        """The columns of one P @ V. To be promoted, they must fit beside the accumulators."""
        width = self.operands.head_dim_v
        if not self.operands.promotes:
            return width
        room = sm90.REGISTERS[self.consumers].consumer - _REGISTER_MARGIN
        room -= _WORKING_REGISTERS * (width > 128)
        if width + self.tile[1] // 8 <= room:
            return width
        return 32 if width % 64 else 64

    @property
    def pingpong_length(self) -> int:
        """In FP8, a thread's exponentials before the next consumer may start. Found by timing."""
        eighths = 3 if self.operands.head_dim_v < 128 else 2 * self.operands.promotes
        return self.tile[1] // 16 * (4 if self.consumers == 2 else eighths)

    @property
    def consumers(self) -> int:
        return self.strips

    @property
    def registers(self) -> sm90.Registers:
        needed = self._needed_registers + self.queries_in_registers * self.operands.head_dim_qk // 4
        usual = self._usual_registers
        return self._most_registers if needed + self._margin > usual.consumer else usual

    @property
    def fits_registers(self) -> bool:
        return self._needed_registers <= self.registers.consumer

    @property
    def may_spill(self) -> bool:
        operands, spare = self.operands, self.registers.consumer - self._needed_registers
        is_plain = operands.functors.is_plain and not operands.is_split_kv
        if self.consumers == 3 and (self.promotes_scores or not is_plain):
            return True
        if self.consumers == 3 and operands.is_fp8:
            return operands.bias is not None or (operands.window and spare < _REGISTER_MARGIN)
        if self.consumers == 3:
            return operands.head_dim_qk > 128
        if self.promotes_scores and operands.head_dim_v > 192:
            return self.tile[1] > 96
        if operands.is_fp8 and operands.head_dim_v == 256:
            return self.tile[1] > (128 if operands.promotes else 96)
        return spare < self._margin

    @property
    def queries_in_registers(self) -> bool:
        """Then Q @ K reads a third less shared memory."""
        operands, functors = self.operands, self.operands.functors
        room = self._most_registers.consumer
        needed = self._needed_registers + operands.head_dim_qk // 4
        reads = functors.reads_by_key or any(functors.hoisted_mask.terms.values())
        crowded = operands.bias or operands.head_dim_v == 256 or reads
        return not crowded and not operands.is_fp8 and needed + self._margin <= room

    @property
    def score_atom(self) -> sm90.Atom:
        source = "R" if self.queries_in_registers else "S"
        return sm90.Atom(self.tile[1], self.operands.dtype, self.operands.dtype_kv, source)

    @property
    def half_score_atom(self) -> sm90.Atom:
        return sm90.Atom(self.tile[1] // 2, self.operands.dtype, self.operands.dtype_kv, "S")

    @property
    def value_atom(self) -> sm90.Atom:
        weights = E4M3 if self.operands.is_fp8 else self.operands.dtype
        return sm90.Atom(self.partial_width, weights, self.operands.dtype_kv, "R", ("K", "MN"))

    @property
    def staged_bytes(self) -> int:
        return self.tile[0] * self.tile[1] * self.staged.size if self.staged else 0

    @property
    def handover_bytes(self) -> int:
        return 0

    @property
    def stage_bytes(self) -> int:
        keys = self.tile[1] * self._row_bytes(self.operands.head_dim_qk)
        rows, columns = self.value_tile
        return max(keys, rows * self._row_bytes(columns)) + 2 * sm90.BARRIER_BYTES

    @property
    def value_tile(self) -> tuple[int, int]:
        """As it lies in memory."""
        keys, width = self.tile[1], self.operands.head_dim_v
        return (width, keys) if self.operands.is_fp8 else (keys, width)

    @property
    def shared_bytes(self) -> int:
        queries = self.tile[0] * self._row_bytes(self.operands.head_dim_qk)
        others = _BIAS_STAGES * self.staged_bytes + _QUEUE_STAGES * WORK_BYTES
        others += self.handover_bytes
        barriers = 2 * (self.strips + _BIAS_STAGES + _QUEUE_STAGES + 1) + 1
        return self.stages * self.stage_bytes + queries + others + barriers * sm90.BARRIER_BYTES

    @property
    def _is_plain(self) -> bool:
        return self.operands.functors.is_plain and not (self.operands.bias or self.operands.is_fp8)

    @property
    def _needed_registers(self) -> int:
        """For the scores, their rounded weights, the output, and what is read directly."""
        scores = self.tile[1] // 2
        direct = scores if self.operands.functors.reads_by_key else 0
        weights = 0 if self.operands.is_fp8 else scores // 2  # in FP8 they replace the scores
        return scores + weights + self._output_registers + direct + _WORKING_REGISTERS

    @property
    def _output_registers(self) -> int:
        return self.operands.head_dim_v // 2

    @property
    def _most_registers(self) -> sm90.Registers:
        """A lean producer has too few to stage a bias, follow a plan, or fill rows with fp32."""
        is_busy = self.staged or self.operands.is_split_kv or self.operands.out_dtype.bits == 32
        can_be_lean = self.consumers == 2 and not is_busy
        return _LEAN_PRODUCER if can_be_lean else self._usual_registers

    @property
    def _usual_registers(self) -> sm90.Registers:
        if self.blocks_per_sm > 1:
            return _SMALL_REGISTERS
        if self.operands.kv_load is not KvLoad.CP_ASYNC:
            return sm90.REGISTERS[self.consumers]
        if self.consumers == 2 and self.operands.head_dim_v == 256:
            return _LEAN_CP_ASYNC
        return (sm90.REGISTERS | _CP_ASYNC_REGISTERS)[self.consumers]

    @property
    def _margin(self) -> int:
        """A 16-bit kernel stores a result while it holds the next scores."""
        if self.operands.is_fp8 or self.staged:  # a staged bias leaves no smaller tile to take
            return _REGISTER_MARGIN
        return _STORING_MARGINS[self.operands.out_dtype.size]


@dataclass(frozen=True)
class WideHopperAttention(HopperAttention):
    """For heads over 256. Two consumers share 64 rows, and each has half of the output."""

    has_fp8_mma, least_default_stages = False, 2
    mainloop, consumers, queries_in_registers, prefetches_kv = "wide", 2, False, False

    @classmethod
    def leaves_decoding(cls, operands: Operands) -> bool:
        return operands.stored.size == 1

    @classmethod
    def default_tiles(cls, operands: Operands) -> dict[int, tuple[int, ...]]:
        """FP8 is widened by a warp for each stage, so it gains from more and smaller ones."""
        return {sm90.MMA_ROWS: (32,) if operands.stored.size == 1 else (64, 32)}

    @classmethod
    def configure(
        cls, operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
    ) -> Self:
        if tile[0] != sm90.MMA_ROWS:
            raise SpecError(f"tile is {tile}. With a head over 256, use 16 or 64 queries.")
        if operands.path is Path.STAGED_BIAS:
            raise SpecError("A head over 256 leaves no room to stage a bias.")
        return super().configure(operands, tile, stages, target)

    @property
    def reads_keys_once(self) -> bool:
        """So that a chain's sums stay in L2. Other wide heads also bring prefill to this tile."""
        return self.chains_splits and self.operands.is_latent

    @property
    def chains_splits(self) -> bool:
        return self.operands.is_invariant

    @property
    def partial_width(self) -> int:
        return self.operands.head_dim_v // self.consumers

    @property
    def handover_bytes(self) -> int:
        """Of the weights, and of each thread's two factors."""
        weights = sm90.MMA_ROWS * self.tile[1] * self.operands.dtype.size
        return weights + 2 * sm90.WARPGROUP_THREADS * FP32.size

    @property
    def registers(self) -> sm90.Registers:
        return _LEAN_CP_ASYNC

    @property
    def may_spill(self) -> bool:
        return self._needed_registers + _REGISTER_MARGIN > self.registers.consumer

    @property
    def _output_registers(self) -> int:
        return self.partial_width // 2


FAMILY = HopperAttention
