"""Runs a program on a device. This is the warm path, so it is written for speed."""

from collections.abc import Sequence
from typing import Any, Self

from nvrtc_kernels.core.program import Program
from nvrtc_kernels.runtime import scratch
from nvrtc_kernels.runtime.arrays.library import Library
from nvrtc_kernels.runtime.commands import Command, commands_of
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import check
from nvrtc_kernels.runtime.frame import Frame
from nvrtc_kernels.runtime.packing import Packing


class Executable:
    """A program whose kernels are loaded, at one shape. Its device's context must be current.

    `workspace` holds the scratch memory's size, and then the offsets of buffers and views.
    Unless the caller supplies that memory, it comes from `library`.
    """

    def __init__(
        self,
        packing: Packing,
        numbers: Sequence[Any],
        workspace: Sequence[int],
        device: Device,
        library: Library,
    ) -> None:
        self.packing, self._numbers = packing, numbers
        self.workspace_bytes, *self._offsets = workspace
        self._ordinal, self._library = device.ordinal, library
        # Each thread takes a frame for the length of a launch, so none waits for another.
        self._idle_frames: list[Frame] = []
        self._is_new = True

    @classmethod
    def of(cls, program: Program, device: Device, inputs: Sequence[str], library: Library) -> Self:
        """`inputs` names the addresses and scalars, in the order in which `run` is given them."""
        packing = Packing(program, device, inputs)
        return cls(packing, packing.numbers, program.workspace, device, library)

    def commands(self, values: list[Any], workspace: int) -> list[Command]:
        """A set to keep, for a graph's nodes."""
        frame = Frame(self.packing, self._numbers)
        frame.load(self._with_own_buffers(values, workspace))
        return commands_of(frame)

    def run(self, values: list[Any], stream: int, workspace: int | None = None) -> None:
        if self._offsets:
            if workspace is None and self.workspace_bytes:
                return self._run_in_scratch(values, stream)
            values = self._with_own_buffers(values, workspace or 0)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._find_frame()
        if values != frame.values:
            frame.load(values)
        if stream != frame.stream:
            frame.set_stream(stream)
        for enqueue in frame.enqueues:
            reply = enqueue()
            if reply[0]:
                check(reply)
        self._idle_frames.append(frame)
        return None

    def _with_own_buffers(self, values: list[Any], workspace: int) -> list[Any]:
        values = values + [workspace + offset for offset in self._offsets]
        if bases := self.packing.view_bases:
            for i, base in enumerate(bases, len(values) - len(bases)):
                values[i] += values[base] - workspace
        return values

    def _find_frame(self) -> Frame:
        """A shape may never come again, as in decoding, so a new one takes the last new one's."""
        packing, is_new, self._is_new = self.packing, self._is_new, False
        if is_new:
            others, packing.newest_frames = packing.newest_frames, self._idle_frames
            try:
                frame: Frame = others.pop()
            except IndexError:
                pass
            else:
                frame.reshape(self._numbers)
                return frame
        return Frame(packing, self._numbers)

    def _run_in_scratch(self, values: list[Any], stream: int) -> None:
        library = self._library
        owner, workspace = scratch.take(library, self._ordinal, self.workspace_bytes, stream)
        try:
            self.run(values, stream, workspace)
        finally:
            if owner is not None:
                library.release_scratch(owner, stream)
