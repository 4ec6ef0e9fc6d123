"""The decode kernel: 16 rows, whose warps divide the keys and the head. Both families use it.

It also runs heads over 256 for the `portable` family, since its Q takes no shared memory.
"""

from dataclasses import dataclass, replace
from typing import Self

from nvrtc_kernels.core.dtypes import FP8, FP16, FP32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.ops.arch import sm80
from nvrtc_kernels.ops.arch.sm90 import SLAB_ROW_BYTES
from nvrtc_kernels.ops.attention.forward.kernel import WORK_BYTES, AttentionKernel, Operands
from nvrtc_kernels.ops.attention.forward.sm80_kernel import Sm80Kernel

ROWS = 16

_WARPS, _MMA_DEPTH = 4, 16
_MOST_DEPTH, _MOST_WIDTH = 192, 128  # of a warp's slice of the head, which its registers hold
_WARP_STAGE_BYTES, _RESULT_PADDING_BYTES = 8192, 32
_MOST_DEFAULT_STAGES = 6


@dataclass(frozen=True)
class DecodeAttention(Sm80Kernel):
    has_clusters: bool = False

    arch, is_decode = "decode", True
    combine_steps = 8  # its steps are short, and a second block on an SM does not halve them

    @classmethod
    def for_wide_heads(cls) -> type[AttentionKernel]:
        return cls

    @classmethod
    def default_tiles(cls, operands: Operands) -> dict[int, tuple[int, ...]]:
        team_warps, (least, most) = _team_warps(operands), _tile_keys(operands)
        is_short = 32 * _stored_row_bytes(operands) <= team_warps * _WARP_STAGE_BYTES
        return {ROWS: (most if is_short else least,)}

    @classmethod
    def configure(
        cls, operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
    ) -> Self:
        keys = _tile_keys(operands)
        if tile[0] != ROWS or tile[1] not in keys:
            choices = " or ".join(map(str, dict.fromkeys(keys)))
            raise SpecError(
                f"tile is {tile}. With this head, use {ROWS} queries and {choices} keys."
            )
        depth = round_up(operands.head_dim_qk, _MMA_DEPTH * _team_warps(operands))
        bare = cls.bare(replace(operands, head_dim_qk=depth), tile, target)
        bare = replace(bare, has_clusters=target.is_hopper)
        return bare.with_stages(True, stages, _MOST_DEFAULT_STAGES)

    @property
    def team_warps(self) -> int:
        return _team_warps(self.operands)

    @property
    def atom(self) -> str:
        dtype = FP16 if self.operands.stored in FP8 else self.operands.dtype
        return sm80.atom(dtype, dtype)

    @property
    def stage_bytes(self) -> int:
        return self.tile[1] * _stored_row_bytes(self.operands)

    @property
    def shared_bytes(self) -> int:
        row_bytes = self.operands.head_dim_v * FP32.size + _RESULT_PADDING_BYTES
        results = _WARPS // self.team_warps * ROWS * row_bytes
        scores = (self.team_warps > 1) * self.team_warps * ROWS * self.tile[1] * FP32.size
        others = scores + self.threads * ALIGNMENT + WORK_BYTES
        return max(self.stages * self.stage_bytes, results) + others

    @property
    def speed(self) -> float:
        return 1

    @property
    def may_spill(self) -> bool:
        return False


def _team_warps(operands: Operands) -> int:
    depth, width = operands.head_dim_qk / _MOST_DEPTH, operands.head_dim_v / _MOST_WIDTH
    return min(warps for warps in (1, 2, _WARPS) if warps >= max(depth, width))


def _tile_keys(operands: Operands) -> tuple[int, int]:
    """The fewest and the most. One ldmatrix reads 32 keys of FP8."""
    teams = _WARPS // _team_warps(operands)
    return teams * 32 // operands.stored.size, teams * 32


def _stored_row_bytes(operands: Operands) -> int:
    values = 0 if operands.is_latent else operands.head_dim_v
    sizes = (n * operands.stored.size for n in (operands.head_dim_qk, values))
    return sum(round_up(size, SLAB_ROW_BYTES) for size in sizes)
