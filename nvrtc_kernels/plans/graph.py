"""A CUDA graph of bound launches."""

import weakref
from collections.abc import Iterable
from typing import Any

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.plans.launch import DeviceLaunch, Launch
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.arrays.intake import common_ordinal, default_stream
from nvrtc_kernels.runtime.commands import Command
from nvrtc_kernels.runtime.graphs import ExecutableGraph
from nvrtc_kernels.runtime.scratch import LastingScratch


class Graph:
    """Runs bound launches in order, for the host time of one.

    It keeps their operands and its scratch memory alive, until its last launch of them has ended.
    """

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._launches = _on_one_device(launches)
        self._device = self._launches[0]._device
        self._scratch = LastingScratch(self._device, 0)
        with self._device:
            commands, self._scratch = self._lay_out(self._launches)
            owners = self._launches, self._scratch
            self._executable = ExecutableGraph(self._device, commands, owners)
        weakref.finalize(self, self._executable.destroy).atexit = False

    def launch(self, stream: Any = None) -> list[Any]:
        """Runs on `stream`, by default the first launch's. Returns each launch's results."""
        launches = self._launches
        if stream is None:
            handle = default_stream(launches[0]._operands.library, self._device.ordinal)
        else:
            handle = streams.stream_handle(stream)
        with self._device:
            if streams.is_capturing(handle):
                raise UnsupportedError("A Graph cannot be captured. Capture its launches instead.")
            self._executable.launch(handle)
            if not all(launch._operands.ordered_by for launch in launches):
                streams.synchronize(handle)
            if streams.held:
                streams.release_finished()
        return [launch._results for launch in launches]

    def update(self, launches: Iterable[Launch]) -> None:
        """Takes other tensors and scalars in place. Other steps raise, and change nothing."""
        checked = _on_one_device(launches)
        common_ordinal(
            {"the graph": self._device.ordinal, "the update": checked[0]._device.ordinal}
        )
        with self._device:
            commands, scratch = self._lay_out(checked)
            self._executable.update(commands, (checked, scratch))
        self._launches, self._scratch = checked, scratch

    def _lay_out(self, launches: list[DeviceLaunch]) -> tuple[list[Command], LastingScratch]:
        """The launches run one after another, so they share one piece of scratch memory."""
        size = max(launch._unsupplied_bytes for launch in launches)
        fits = size <= self._scratch.size
        scratch = self._scratch if fits else LastingScratch(self._device, size)
        return [each for launch in launches for each in launch._commands(scratch.address)], scratch


def _on_one_device(launches: Iterable[Launch]) -> list[DeviceLaunch]:
    given = list(launches) if isinstance(launches, Iterable) else []
    if not given or not all(isinstance(launch, Launch) for launch in given):
        raise SpecError(
            f"launches is {launches!r}. Give a list of one or more from Plan.bind or bind."
        )
    checked = [launch._for_graph() for launch in given]
    common_ordinal({f"launch {i}": launch._device.ordinal for i, launch in enumerate(checked)})
    return checked
