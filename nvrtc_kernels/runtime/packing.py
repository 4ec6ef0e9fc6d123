"""Lays all that the driver needs for a program in one block of host memory.

That is each step's launch config and arguments, and the shapes of its tensor maps. One `struct`
call fills the block for any shape. The addresses and scalars are patched in afterwards.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nvrtc_kernels.core.kernel import Dim3, dim3
from nvrtc_kernels.core.params import TENSOR_MAP, ParamType
from nvrtc_kernels.core.program import KernelStep, MemsetStep, Program, Scalar, Single, TensorMap
from nvrtc_kernels.core.symbols import has_symbols
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.runtime import tensor_maps
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.functions import Function

POINTER = struct.Struct("<Q")
MEMSET = struct.Struct("<4Q")  # the arguments of cuMemsetD8Async


class KernelPlace(NamedTuple):
    function: Function
    cluster: Dim3
    config: int  # these two are offsets in the block
    parameters: int


class MapPlace(NamedTuple):
    offset: int
    shape_offset: int
    manner: tensor_maps.Manner
    varies: bool  # with the program's sizes


@dataclass
class Uses:
    """Where one of a call's addresses or scalars goes."""

    fields: list[tuple[Callable[..., None], int]] = field(default_factory=list)
    maps: list[MapPlace] = field(default_factory=list)


class Packing:
    """`inputs` names the addresses and scalars of a call, and scratch buffers and views follow.

    `numbers` fill the block. They are the only part that depends on the program's sizes.
    """

    def __init__(self, program: Program, device: Device, inputs: Sequence[str]) -> None:
        self.variants, self.context = program.variants, device.context
        self.numbers: list[Any] = []
        self.varying: list[tuple[Callable[..., None], int, slice]] = []  # runs that hold symbols
        self.pointers: list[tuple[int, int]] = []  # a place in the block, and what it points to
        self.streams: list[int] = []
        self.newest_frames: list[Any] = []  # of the last shape that was new
        self._codes, self._size = ["<"], 0
        self._uses = {name: Uses() for name in (*inputs, *program.scratch, *program.views)}
        self.view_bases = [list(self._uses).index(name) for name, _ in program.views.values()]
        self.steps = [
            self._add_memset(step)
            if isinstance(step, MemsetStep)
            else self._add_kernel(step, device)
            for step in program.steps
        ]
        self.block = struct.Struct("".join(self._codes))
        self.uses = [(i, x.fields, x.maps) for i, x in enumerate(self._uses.values())]

    def _add_memset(self, step: MemsetStep) -> int:
        offset = self._add("2Q", (0, 0))
        self._add("Q", (step.size,))
        self._add("Q", (0,))
        self._uses[step.buffer].fields.append((POINTER.pack_into, offset))
        self.streams.append(offset + 3 * POINTER.size)
        return offset

    def _add_kernel(self, step: KernelStep, device: Device) -> KernelPlace:
        function, variant = device.functions[step.variant], step.variant
        start, maps = self._add("", (), TENSOR_MAP.alignment), []
        for param in variant.params.fields:
            argument, kind = step.arguments[param.name], param.type
            self._pad(start + param.offset)
            if isinstance(argument, list):
                kind = replace(kind, length=None)
            for each in argument if isinstance(argument, list) else [argument]:
                maps += [(self._size, each)] * isinstance(each, TensorMap)
                self._add_argument(each, kind)
        self._pad(start + variant.params.size)
        for offset, each in maps:
            assert isinstance(each, TensorMap)
            numbers = tensor_maps.shape_of(each)
            shape = self._add(tensor_maps.shape_code(each), numbers)
            place = MapPlace(offset, shape, tensor_maps.manner_of(each), has_symbols(numbers))
            self._uses[each.tensor.buffer].maps.append(place)

        offsets = [0] if variant.is_ours else [param.offset for param in variant.params.fields]
        parameters = self._add(f"{POINTER.size * len(offsets)}x", ())
        self.pointers += [(parameters + POINTER.size * i, start + x) for i, x in enumerate(offsets)]
        geometry = *function.grid(step.blocks, step.cluster), *dim3(variant.threads)
        attributes = function.attributes(step.cluster)
        config = self._add("7I", (*geometry, variant.shared_bytes))  # a CUlaunchConfig
        self.streams.append(self._add("QQI4x", (0, *attributes)))
        # One of the two clusters is all ones.
        return KernelPlace(function, max(step.cluster, variant.cluster), config, parameters)

    def _add_argument(self, value: Single, kind: ParamType) -> None:
        name = value.buffer if isinstance(value, Tensor) else None
        if isinstance(value, Scalar):
            name, value = (value.name, None) if value.name in self._uses else (None, value.default)
        if name:
            self._uses[name].fields.append((kind.packer.pack_into, self._size))
        if value is None or isinstance(value, Tensor | TensorMap):
            self._pad(self._size + kind.packer.size)
        else:
            values = value if isinstance(value, tuple) else (value,)
            self._add(kind.packer.format[1:], values, alignment=1)

    def _add(self, code: str, values: Sequence[Any], alignment: int = POINTER.size) -> int:
        offset = self._pad(self._size + -self._size % alignment)
        self._codes.append(code)
        if has_symbols(values):
            run = slice(len(self.numbers), len(self.numbers) + len(values))
            self.varying.append((struct.Struct(f"<{code}").pack_into, offset, run))
        self.numbers += values
        self._size += struct.calcsize(f"<{code}")
        return offset

    def _pad(self, offset: int) -> int:
        if offset > self._size:
            self._codes.append(f"{offset - self._size}x")
            self._size = offset
        return offset
