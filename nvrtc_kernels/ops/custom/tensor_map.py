"""A TMA descriptor as an argument of the user's own kernel."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from nvrtc_kernels.core import program
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_counts, settle
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor

_SWIZZLES = (0, 32, 64, 128)
_LONGEST_BOX_SIDE = 256
_RANKS = (2, 1, 3, 4, 5)


@dataclass(frozen=True, eq=False)
class TensorMap:
    """For a `const __grid_constant__` parameter of 128 bytes, aligned to 64.

    `box` spans the array's last axes, outermost first; the kernel's coordinates run the other way.
    `swizzle` is in bytes. Reads outside the array give zeros.
    """

    array: Any
    _: KW_ONLY
    box: tuple[int, ...]
    swizzle: int = 0

    def __post_init__(self) -> None:
        settle(self, box=parse_counts(self.box, "box", _RANKS))
        if max(self.box) > _LONGEST_BOX_SIDE:
            raise SpecError(f"box is {self.box}. Keep each side to {_LONGEST_BOX_SIDE} or less.")
        if self.swizzle not in _SWIZZLES:
            raise SpecError(f"swizzle is {self.swizzle!r}. Use one of {_SWIZZLES}.")

    def _describe(self, tensor: Tensor) -> program.TensorMap:
        if not len(self.box) <= tensor.rank <= max(_RANKS) or tensor.size == 0:
            raise SpecError(
                f"{tensor.buffer} has shape {tensor.shape} and a box of {self.box}. Give an array "
                f"that is not empty, with {len(self.box)} to {max(_RANKS)} axes."
            )
        if not program.tma_can_read(tensor):
            raise SpecError(
                f"{tensor.buffer} has strides {tensor.strides}. Make its last axis contiguous, and "
                f"its address and other strides multiples of {ALIGNMENT} bytes."
            )
        width = self.box[-1] * tensor.dtype.size
        if width % ALIGNMENT or width > (self.swizzle or width):
            raise SpecError(
                f"box is {self.box}, so its rows have {width} bytes. Make that a multiple of "
                f"{ALIGNMENT}, and no more than any swizzle."
            )
        return program.TensorMap(tensor, self.box, self.swizzle)
