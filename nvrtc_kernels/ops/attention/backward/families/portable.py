"""The `portable` family: passes on cp.async and mma.sync, for any GPU from Ampere on."""

from dataclasses import dataclass

from nvrtc_kernels.core.params import LONG, pointer_to
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.arch.sm90 import WARPGROUP_THREADS
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel

_MOST_HELD = 192  # registers. The rest are for operands and addresses.
_REGISTER_MARGIN = 32


@dataclass(frozen=True)
class PortableBackward(BackwardKernel):
    family, arch = "portable", "sm80"
    outer_rows, inner_choices = 64, (64, 32, 16)
    operand_params = {  # noqa: RUF012
        "operands": pointer_to("const char").array(4),
        "operand_strides": LONG.array(12),
    }

    def fits(self, target: Target) -> bool:
        return self.held_registers <= _MOST_HELD and self.shared_bytes <= target.shared_bytes

    def is_usual(self, target: Target) -> bool:
        margin = _REGISTER_MARGIN + self.inner_rows // 2 * self.operands.functors.reads_by_key
        return self.held_registers + margin <= _MOST_HELD

    def operand_arguments(self, operands: list[Tensor]) -> dict[str, Argument]:
        strides = tuple(stride for each in operands for stride in each.byte_strides[:3])
        return {"operands": list(operands), "operand_strides": strides}

    @property
    def threads(self) -> int:
        return WARPGROUP_THREADS

    @property
    def shared_bytes(self) -> int:
        operands = self.operands
        row = operands.row_bytes(operands.head_dim_qk) + operands.row_bytes(operands.head_dim_v)
        stats = self.tile[0] * operands.stats_bytes * (1 + self.is_over_keys)
        return (self.outer_rows + 2 * self.inner_rows) * row + stats


FAMILY = PortableBackward
