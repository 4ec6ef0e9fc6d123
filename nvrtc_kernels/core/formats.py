"""The scaled formats: which elements of an FP8 matrix share a scale, and what that scale is.

The specs, the command, the quantiser and the kernels' choice of path all read this one table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.dtypes import BF16, E8M0, FP32, DType

WHOLE = 2**31  # the side of a block that spans its axis
LAYOUTS = ("plain", "128x4")


def block_name(block: Sequence[int]) -> str:
    return "x".join(map(str, block))


@dataclass(frozen=True)
class Format:
    block: tuple[int, int]  # the rows and columns that share a scale; powers of two
    scale_dtypes: tuple[DType, ...] = (FP32, E8M0)  # the usual one first
    may_be_tiled: bool = False  # its scales may lie in the 128x4 layout
    # If no MMA can apply its scales, the dtype that it is dequantised to.
    converts_to: DType | None = None

    @property
    def is_blocked(self) -> bool:
        """If not, its scales broadcast."""
        return WHOLE not in self.block

    @property
    def name(self) -> str:
        if self.is_blocked:
            return block_name(self.block)
        return "row" if self.block[0] == 1 else "column" if self.block[1] == 1 else "tensor"


def _and_transpose(rows: int, columns: int, **others: Any) -> list[Format]:
    return [Format((rows, columns), **others), Format((columns, rows), **others)]


PER_TENSOR = Format((WHOLE, WHOLE))  # or for each matrix of a batch
MXFP8 = _and_transpose(1, 32, scale_dtypes=(E8M0,), may_be_tiled=True, converts_to=BF16)
_BLOCKWISE = [*_and_transpose(1, 128), Format((128, 128))]
FORMATS = (PER_TENSOR, *_and_transpose(1, WHOLE), *MXFP8, *_BLOCKWISE)

BY_NAME = {each.name: each for each in FORMATS}
BY_BLOCK = {each.block: each for each in FORMATS}
BLOCKS = {each.name: each.block for each in FORMATS if each.is_blocked}

# What `quantize` takes as `per`. The first three differ only in the batch axes that they span.
PER = dict.fromkeys(("tensor", "matrix", "head"), PER_TENSOR)
PER |= {name: BY_NAME[name] for name in ("row", "column")}


def shared_along(axis: int) -> list[Format]:
    """Those that a product can take for an operand that it sums over this axis, -1 or -2."""
    return [each for each in FORMATS if each.block[axis] > 1]
