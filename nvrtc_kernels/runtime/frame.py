"""A packed program in host memory, which is patched in place for each call."""

from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from functools import partial
from typing import Any

from nvrtc_kernels.core.params import TENSOR_MAP
from nvrtc_kernels.runtime import tensor_maps
from nvrtc_kernels.runtime.driver import check, cu
from nvrtc_kernels.runtime.packing import MEMSET, POINTER, KernelPlace, Packing

Enqueue = Callable[[], tuple[Any, ...]]


class Frame:
    __slots__ = ("_encoders", "address", "enqueues", "memory", "packing", "stream", "values")

    def __init__(self, packing: Packing, numbers: Sequence[Any]) -> None:
        storage = bytearray(packing.block.size + TENSOR_MAP.alignment)
        start = addressof(c_char.from_buffer(storage))
        skipped = -start % TENSOR_MAP.alignment
        self.packing, self.address = packing, start + skipped
        self.memory = memoryview(storage)[skipped:]
        self.enqueues = [self._enqueue(step) for step in packing.steps]
        packing.block.pack_into(self.memory, 0, *numbers)
        for offset, target in packing.pointers:
            POINTER.pack_into(self.memory, offset, self.address + target)
        self.values: list[Any] | None = None
        self.stream = 0
        self._encoders: list[tuple[int, Callable[[int], None]]] = []  # of the maps that vary

    def reshape(self, numbers: Sequence[Any]) -> None:
        """Gives a frame that has been loaded another shape. Its addresses and scalars stay."""
        memory, values = self.memory, self.values or []
        for write, offset, run in self.packing.varying:
            write(memory, offset, *numbers[run])
        for position, encode in self._encoders:
            encode(values[position])

    def load(self, values: list[Any]) -> None:
        """Writes those of a call's addresses and scalars that differ from the last call's."""
        old, memory, start = self.values, self.memory, self.address
        if old is None:
            return self._load_first(values)
        for position, fields, maps in self.packing.uses:
            if (value := values[position]) != old[position]:
                for write, offset in fields:
                    write(memory, offset, value)
                for offset, _, _, _ in maps:
                    if status := tensor_maps.replacer()(start + offset, value):
                        check((cu.CUresult(status),))
        self.values = values
        return None

    def set_stream(self, stream: int) -> None:
        for offset in self.packing.streams:
            POINTER.pack_into(self.memory, offset, stream)
        self.stream = stream

    def _load_first(self, values: list[Any]) -> None:
        memory, start = self.memory, self.address
        for position, fields, maps in self.packing.uses:
            for write, offset in fields:
                write(memory, offset, values[position])
            for offset, shape_offset, manner, varies in maps:
                encode = tensor_maps.encoder(start + offset, start + shape_offset, manner)
                encode(values[position])
                self._encoders += [(position, encode)] * varies
        self.values = values

    def _enqueue(self, step: KernelPlace | int) -> Enqueue:
        if isinstance(step, int):
            return partial(_memset, self.memory, step)
        config = cu.CUlaunchConfig(self.address + step.config)
        parameters = self.address + step.parameters
        return partial(cu.cuLaunchKernelEx, config, step.function.handle, parameters, 0)


def _memset(memory: memoryview, offset: int) -> Any:
    return cu.cuMemsetD8Async(*MEMSET.unpack_from(memory, offset))
