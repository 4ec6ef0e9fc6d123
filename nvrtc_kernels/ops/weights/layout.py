"""The sizes of our own layout of packed weights, which headers/nk/weights/layout.cuh describes."""

from typing import NamedTuple

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.weight_formats import Encoding

BLOCK_ROWS, BLOCK_DEPTH = 16, 128
GLOBAL_SCALE_BYTES = 16
_LINE_BYTES = 128  # of L2, on which each matrix starts


class Layout(NamedTuple):
    """Formats that differ only in how a checkpoint stores them have the same one."""

    encoding: Encoding
    group: int
    scale: DType
    has_zeros: bool

    @property
    def label(self) -> str:
        return f"{self.encoding.name.lower()}_g{self.group}_{self.scale}" + "_z" * self.has_zeros

    @property
    def block_bytes(self) -> int:
        of_groups = BLOCK_DEPTH // self.group * (self.scale.size + self.has_zeros)
        return BLOCK_ROWS * (BLOCK_DEPTH * self.encoding.bits // 8 + of_groups)

    @property
    def weight_bytes(self) -> float:
        return self.block_bytes / (BLOCK_ROWS * BLOCK_DEPTH)

    def trailer_at(self, n: int, k: int) -> int:
        return ceil_div(n, BLOCK_ROWS) * ceil_div(k, BLOCK_DEPTH) * self.block_bytes

    def order_at(self, n: int, k: int, inverse: bool = False) -> int:
        """Of the int32 column at each position, or else of each column's position."""
        return self.trailer_at(n, k) + GLOBAL_SCALE_BYTES + 4 * k * inverse

    def matrix_bytes(self, n: int, k: int, ordered: bool = False) -> int:
        return round_up(self.order_at(n, k) + 8 * k * ordered, _LINE_BYTES)
