"""Runs a program on a device. This is the warm path, so it is written for speed."""

from collections.abc import Sequence
from typing import Any

from nvrtc_kernels.core.program import KernelStep, Program
from nvrtc_kernels.runtime import scratch
from nvrtc_kernels.runtime.arrays.library import Library
from nvrtc_kernels.runtime.commands import Command, KernelCommand, MemsetCommand, Patch
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import check


class Frame:
    """One set of a program's commands, and the values that they hold at present."""

    __slots__ = ("commands", "patches", "stream", "values")

    def __init__(self, program: Program, device: Device, inputs: Sequence[str]) -> None:
        self.commands: list[Command] = [
            KernelCommand(step, device.functions[step.variant], inputs)
            if isinstance(step, KernelStep)
            else MemsetCommand(step, device.context)
            for step in program.steps
        ]
        positions = {name: i for i, name in enumerate((*inputs, *program.scratch))}
        self.patches: list[tuple[int, Patch]] = [
            (positions[name], patch) for command in self.commands for name, patch in command.patches
        ]
        self.values: list[Any] = [None] * len(positions)
        self.stream: int | None = None

    def load(self, values: list[Any]) -> None:
        old = self.values
        for position, patch in self.patches:
            if values[position] != old[position]:
                patch(values[position])
        self.values = values


class Executable:
    """A program whose kernels are loaded. Its device's context must be current.

    `inputs` names the addresses and scalars, in the order in which `run` is given them.
    Scratch memory comes from `library`.
    """

    def __init__(
        self, program: Program, device: Device, inputs: Sequence[str], library: Library
    ) -> None:
        self._library = library
        self.program = program
        self.device = device
        self._inputs = inputs
        self._scratch_bytes = program.workspace_bytes
        # Each thread takes a frame for the length of a launch, so none waits for another.
        self._idle_frames: list[Frame] = []

    def commands(self, values: list[Any], workspace: int) -> list[Command]:
        """A set to keep, for a graph's nodes."""
        frame = self._new_frame()
        frame.load(self._with_workspace(values, workspace))
        return frame.commands

    def run(self, values: list[Any], stream: int, workspace: int | None = None) -> None:
        if self._scratch_bytes:
            if workspace is None:
                return self._run_in_scratch(values, stream)
            values = self._with_workspace(values, workspace)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._new_frame()
        if values != frame.values:
            frame.load(values)
        if stream != frame.stream:
            for command in frame.commands:
                command.set_stream(stream)
            frame.stream = stream
        for command in frame.commands:
            reply = command.enqueue()
            if reply[0]:
                check(reply)
        self._idle_frames.append(frame)
        return None

    def _run_in_scratch(self, values: list[Any], stream: int) -> None:
        library = self._library
        owner, workspace = scratch.take(library, self.device.ordinal, self._scratch_bytes, stream)
        try:
            self.run(values, stream, workspace)
        finally:
            if owner is not None:
                library.release_scratch(owner, stream)

    def _new_frame(self) -> Frame:
        return Frame(self.program, self.device, self._inputs)

    def _with_workspace(self, values: list[Any], workspace: int) -> list[Any]:
        return values + [workspace + offset for offset in self.program.scratch.values()]
