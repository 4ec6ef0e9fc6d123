"""What the forward kernels on cp.async and mma.sync share."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from nvrtc_kernels.core.params import INT, LONG, pointer_to
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.arch.sm90 import WARPGROUP_THREADS
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, Operands
from nvrtc_kernels.ops.attention.tiling import Tiling

_RESERVED_BYTES = 1024  # of an SM's shared memory, for each block


@dataclass(frozen=True)
class Sm80Kernel(AttentionKernel):
    block_bytes: int  # the most shared memory that the target lets a block have
    is_blackwell: bool  # whose code takes more registers

    family, arch = "portable", "sm80"
    query_params = {  # noqa: RUF012
        "q": pointer_to("const char"),
        "q_strides": LONG.array(3),
        "query_bytes": INT,
    }

    @classmethod
    def bare(cls, operands: Operands, tile: tuple[int, ...], target: Target) -> Self:
        return cls(operands, tile, 0, target.shared_bytes, target.capability >= 100)

    def with_stages(self, fits_registers: bool, stages: int | None, enough: int) -> Self:
        """Unset `stages` leave room for a second block."""
        most, paired = self.most_stages(blocks=1), self.most_stages(blocks=2)
        self.require_room(fits_registers, stages, most)
        return replace(self, stages=stages or min(paired if paired >= 2 else most, enough))

    def query_arguments(self, q: Tensor, tiling: Tiling) -> dict[str, Argument]:
        return {"q": q, "q_strides": q.byte_strides[:3], "query_bytes": q.shape[3] * q.dtype.size}

    @property
    @abstractmethod
    def stage_bytes(self) -> int: ...

    @property
    def threads(self) -> int:
        return WARPGROUP_THREADS

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.stages <= self.most_stages(blocks=2) else 1

    def most_stages(self, blocks: int) -> int:
        room = (self.block_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
        full = replace(self, stages=room // self.stage_bytes)
        return (room - full.shared_bytes) // self.stage_bytes + full.stages
