"""The `portable` family: attention on cp.async and mma.sync, for any GPU from Ampere on."""

from dataclasses import dataclass
from typing import Self

from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch import sm80
from nvrtc_kernels.ops.attention.forward.decode import DecodeAttention
from nvrtc_kernels.ops.attention.forward.kernel import WORK_BYTES, AttentionKernel, Operands
from nvrtc_kernels.ops.attention.forward.sm80_kernel import Sm80Kernel

TILE_QUERIES = (64, 128)
TILE_KEYS = (32, 64, 96, 128)

_MOST_DEFAULT_STAGES = 4
_HEADS_BYTES = 8
_MOST_HELD = 192  # registers of scores and accumulators. The rest are for operands and addresses.
_REGISTER_MARGIN = 32
_SECOND_STRIP_GAIN = 0.2


@dataclass(frozen=True)
class PortableAttention(Sm80Kernel):
    @classmethod
    def for_wide_heads(cls) -> type[AttentionKernel]:
        return DecodeAttention

    @classmethod
    def default_tiles(cls, operands: Operands) -> dict[int, tuple[int, ...]]:
        return dict.fromkeys((128, 64), (64, 32))

    @classmethod
    def configure(
        cls, operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
    ) -> Self:
        cls.require_tile(tile, TILE_QUERIES, TILE_KEYS)
        bare = cls.bare(operands, tile, target)
        return bare.with_stages(bare.held_registers <= _MOST_HELD, stages, _MOST_DEFAULT_STAGES)

    @property
    def speed(self) -> float:
        """With a second strip, it uses what it reads of K and V twice."""
        return 1 + _SECOND_STRIP_GAIN * (self.strips - 1)

    @property
    def atom(self) -> str:
        return sm80.atom(self.operands.dtype, self.operands.dtype)

    @property
    def stage_bytes(self) -> int:
        widest = max(self.operands.head_dim_qk, self.operands.head_dim_v)
        return self.tile[1] * self._row_bytes(widest)

    @property
    def shared_bytes(self) -> int:
        queries = self.tile[0] * self._row_bytes(self.operands.head_dim_qk)
        return self.stages * self.stage_bytes + queries + WORK_BYTES + _HEADS_BYTES

    @property
    def held_registers(self) -> int:
        return self.strips * (self.tile[1] + self.operands.head_dim_v) // 2

    @property
    def may_spill(self) -> bool:
        read = self.strips * self.tile[1] // 2 * self.operands.functors.reads_by_key
        is_plain = self.operands.functors.is_plain and not read
        margin = 0 if is_plain and not self.is_blackwell else _REGISTER_MARGIN
        return self.held_registers + read + margin > _MOST_HELD


FAMILY = PortableAttention
