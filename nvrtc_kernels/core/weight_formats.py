"""The formats of low-bit weights: what a code means, and how a checkpoint stores each tensor.

The specs, the checks of a caller's tensors, and the kernels that pack them all read this table.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

from nvrtc_kernels.core.dtypes import BF16, E4M3, E8M0, FP16, FP32, INT8, INT32, UINT8, DType
from nvrtc_kernels.core.tensor import Shape

IN_ORDER = 0x76543210


class Encoding(Enum):
    UINT4 = "(code - zero point) * scale"
    INT8 = "code * scale"
    E2M1 = "a 4-bit float * scale"

    @property
    def bits(self) -> int:
        return 8 if self is Encoding.INT8 else 4


@dataclass(frozen=True)
class Storage:
    """How a tensor holds a matrix of fields, which has a row for each of N."""

    dtypes: tuple[DType, ...]  # the usual one first
    transposed: bool = False
    nibbles_along: Literal["n", "k"] | None = None  # or else an element is one field
    places: int = IN_ORDER  # nibble i of this says which nibble of an element holds its field i
    bias: int = 0  # has been subtracted from each element, with borrows

    @property
    def fields_per_element(self) -> tuple[int, int]:
        """Down, and across."""
        count = 2 * self.dtypes[0].size
        return count if self.nibbles_along == "n" else 1, count if self.nibbles_along == "k" else 1

    def shape(self, rows: int, columns: int) -> Shape:
        down, across = self.fields_per_element
        return (rows // down, columns // across)[:: -1 if self.transposed else 1]


@dataclass(frozen=True)
class WeightFormat:
    name: str
    encoding: Encoding
    data: Storage
    scale: Storage
    zero: Storage | None = None
    needs_zero: bool = False
    group_sizes: tuple[int, ...] = (128, 64, 32)  # the usual one first

    @property
    def is_integer(self) -> bool:
        """Then a group may also span all of K, and the columns may be out of order."""
        return self.encoding is not Encoding.E2M1

    @property
    def has_global_scale(self) -> bool:
        return self.scale.dtypes[0] is E4M3


_SCALES, _GPTQ_SCALES = Storage((BF16, FP16, FP32)), Storage((FP16, BF16, FP32), transposed=True)
_GPTQ_DATA, _GPTQ_ZEROS = (Storage((INT32,), True, axis) for axis in ("k", "n"))
_AWQ = replace(_GPTQ_ZEROS, places=0x73625140)
_INT4_DATA, _INT4_ZEROS = Storage((INT32,), nibbles_along="k"), Storage((INT32,), nibbles_along="n")
_FP4_DATA = Storage((UINT8,), nibbles_along="k")

WEIGHT_FORMATS = {
    each.name: each
    for each in (
        WeightFormat(
            "gptq",
            Encoding.UINT4,
            _GPTQ_DATA,
            _GPTQ_SCALES,
            replace(_GPTQ_ZEROS, bias=0x11111111),
            True,
        ),
        WeightFormat("gptq_v2", Encoding.UINT4, _GPTQ_DATA, _GPTQ_SCALES, _GPTQ_ZEROS, True),
        WeightFormat("awq", Encoding.UINT4, _AWQ, _GPTQ_SCALES, _AWQ, True),
        WeightFormat("int4", Encoding.UINT4, _INT4_DATA, _SCALES, _INT4_ZEROS),
        WeightFormat("int8", Encoding.INT8, Storage((INT8,)), _SCALES),
        WeightFormat("mxfp4", Encoding.E2M1, _FP4_DATA, Storage((E8M0, UINT8)), group_sizes=(32,)),
        WeightFormat("nvfp4", Encoding.E2M1, _FP4_DATA, Storage((E4M3,)), group_sizes=(16,)),
    )
}
