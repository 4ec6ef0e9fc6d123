"""The `portable` family: attention on cp.async and mma.sync, for any GPU from Ampere on."""

from dataclasses import dataclass, replace
from typing import Self

from nvrtc_kernels.core.params import INT, LONG, pointer_to
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.arch import sm80
from nvrtc_kernels.ops.arch.sm90 import WARPGROUP_THREADS
from nvrtc_kernels.ops.attention.forward.kernel import WORK_BYTES, AttentionKernel, Operands
from nvrtc_kernels.ops.attention.tiling import Tiling

TILE_QUERIES = (64, 128)
TILE_KEYS = (32, 64, 96, 128)

_MOST_DEFAULT_STAGES = 4
_HEADS_BYTES = 8
_RESERVED_BYTES = 1024  # of an SM's shared memory, for each block
_MOST_HELD = 192  # registers of scores and accumulators. The rest are for operands and addresses.
_REGISTER_MARGIN = 32
_SECOND_STRIP_GAIN = 0.2


@dataclass(frozen=True)
class PortableAttention(AttentionKernel):
    block_bytes: int  # the most shared memory that the target lets a block have
    is_blackwell: bool  # whose code takes more registers

    family, arch = "portable", "sm80"
    query_params = {  # noqa: RUF012
        "q": pointer_to("const char"),
        "q_strides": LONG.array(3),
        "query_bytes": INT,
    }

    @classmethod
    def default_tiles(cls, operands: Operands) -> dict[int, tuple[int, ...]]:
        return dict.fromkeys((128, 64), (64, 32))

    @classmethod
    def configure(
        cls, operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
    ) -> Self:
        """Unset `stages` leave room for a second block."""
        cls.require_tile(tile, TILE_QUERIES, TILE_KEYS)
        bare = cls(operands, tile, 0, target.shared_bytes, target.capability >= 100)
        most, paired = bare.most_stages(blocks=1), bare.most_stages(blocks=2)
        bare.require_room(bare.held_registers <= _MOST_HELD, stages, most)
        usual = min(paired if paired >= 2 else most, _MOST_DEFAULT_STAGES)
        return replace(bare, stages=stages or usual)

    @property
    def speed(self) -> float:
        """With a second strip, it uses what it reads of K and V twice."""
        return 1 + _SECOND_STRIP_GAIN * (self.strips - 1)

    def query_arguments(self, q: Tensor, tiling: Tiling) -> dict[str, Argument]:
        return {"q": q, "q_strides": q.byte_strides[:3], "query_bytes": q.shape[3] * q.dtype.size}

    @property
    def threads(self) -> int:
        return WARPGROUP_THREADS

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
    def blocks_per_sm(self) -> int:
        return 2 if self.stages <= self.most_stages(blocks=2) else 1

    @property
    def held_registers(self) -> int:
        return self.strips * (self.tile[1] + self.operands.head_dim_v) // 2

    @property
    def may_spill(self) -> bool:
        read = self.strips * self.tile[1] // 2 * self.operands.functors.reads_by_key
        is_plain = self.operands.functors.is_plain and not read
        margin = 0 if is_plain and not self.is_blackwell else _REGISTER_MARGIN
        return self.held_registers + read + margin > _MOST_HELD

    def most_stages(self, blocks: int) -> int:
        room = (self.block_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
        return (room - replace(self, stages=0).shared_bytes) // self.stage_bytes


FAMILY = PortableAttention
