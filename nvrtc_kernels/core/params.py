"""A kernel's parameters, declared once: both its C++ struct and the packing come from here."""

import struct
from dataclasses import dataclass
from functools import cached_property

from nvrtc_kernels.core.extents import round_up


@dataclass(frozen=True)
class ParamType:
    cpp: str
    code: str  # as the `struct` module spells one element
    alignment: int
    length: int | None = None  # for an array

    def array(self, length: int) -> "ParamType":
        return ParamType(self.cpp, self.code, self.alignment, length)

    @cached_property
    def packer(self) -> struct.Struct:
        return struct.Struct("<" + self.code * (self.length or 1))


INT = ParamType("int", "i", 4)
UINT = ParamType("unsigned", "I", 4)
LONG = ParamType("long long", "q", 8)
FLOAT = ParamType("float", "f", 4)
DOUBLE = ParamType("double", "d", 8)
TENSOR_MAP = ParamType("nk::TensorMap", "128s", 64)


def pointer_to(cpp: str) -> ParamType:
    return ParamType(f"{cpp}*", "Q", 8)


@dataclass(frozen=True)
class Param:
    name: str
    type: ParamType
    offset: int


@dataclass(frozen=True)
class Params:
    """The one struct that a kernel takes."""

    fields: tuple[Param, ...]
    size: int


def declare_params(**types: ParamType) -> Params:
    """Lays the fields out in order, as C++ does."""
    fields, end = [], 0
    for name, kind in types.items():
        fields.append(Param(name, kind, round_up(end, kind.alignment)))
        end = fields[-1].offset + kind.packer.size
    alignment = max((kind.alignment for kind in types.values()), default=1)
    return Params(tuple(fields), round_up(end, alignment))
