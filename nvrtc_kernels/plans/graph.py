"""A CUDA graph of bound launches."""

import weakref
from collections.abc import Iterable
from typing import Any

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.plans.launch import DeviceLaunch, Launch
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.arrays.intake import Watch, common_ordinal, watch
from nvrtc_kernels.runtime.commands import Command
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.graphs import ExecutableGraph
from nvrtc_kernels.runtime.scratch import LastingScratch


class Graph:
    """Runs bound launches in order, for the host time of one.

    It keeps their operands and its scratch memory alive, until its last launch of them has ended.
    """

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._launches = _on_one_device(launches)
        self._device, _ = self._launches[0]._place()
        with self._device:
            commands, self._scratch = _lay_out(self._device, self._launches, None)
            owners = self._launches, self._scratch
            self._executable = ExecutableGraph(self._device.ordinal, commands, owners)
        self._watch = _watch_all(self._launches)
        weakref.finalize(self, self._executable.destroy).atexit = False

    def launch(self, stream: Any = None) -> list[Any]:
        """Runs on `stream`, by default the first launch's. Returns each launch's results."""
        launches = self._launches
        if self._watch:
            self._watch.before_run()
        device, handle = launches[0]._place(stream)
        with device:
            if streams.is_capturing(handle):
                raise UnsupportedError("A Graph cannot be captured. Capture its launches instead.")
            if device is not self._device:
                self._rewrite(device, launches)
            self._executable.launch(handle)
            if not all(launch._operands.ordered_by for launch in launches):
                streams.synchronize(handle)
            if streams.held:
                streams.release_finished()
        return [launch._results for launch in launches]

    def update(self, launches: Iterable[Launch]) -> None:
        """Takes other tensors and scalars in place. Other steps raise, and change nothing."""
        checked = _on_one_device(launches)
        common_ordinal({"the graph": self._device.ordinal, "the update": checked[0]._ordinal})
        device, _ = checked[0]._place()
        with device:
            self._rewrite(device, checked)
        self._watch = _watch_all(checked)

    def _rewrite(self, device: Device, launches: list[DeviceLaunch]) -> None:
        """A graph's nodes run in the context that they were made in, whatever the stream's."""
        commands, scratch = _lay_out(device, launches, self._scratch)
        write = self._executable.update if device is self._device else self._executable.replace
        write(commands, (launches, scratch))
        self._device, self._launches, self._scratch = device, launches, scratch


def _lay_out(
    device: Device, launches: list[DeviceLaunch], scratch: LastingScratch | None
) -> tuple[list[Command], LastingScratch]:
    """The launches run one after another, so they share one piece of scratch memory."""
    size = max(launch._unsupplied_bytes(device) for launch in launches)
    if scratch is None or scratch.size < size:
        scratch = LastingScratch(launches[0]._operands.library, device.ordinal, size)
    return [x for launch in launches for x in launch._commands(device, scratch.address)], scratch


def _watch_all(launches: list[DeviceLaunch]) -> Watch | None:
    arrays: dict[str, Any] = {}
    written: set[str] = set()
    for i, launch in enumerate(launches):
        arrays |= {f"{name} of launch {i}": x for name, x in launch._bound.arrays.items()}
        written |= {f"{name} of launch {i}" for name in launch._bound.written}
    return watch(arrays, written)


def _on_one_device(launches: Iterable[Launch]) -> list[DeviceLaunch]:
    given = list(launches) if isinstance(launches, Iterable) else []
    if not given or not all(isinstance(launch, Launch) for launch in given):
        raise SpecError(
            f"launches is {launches!r}. Give a list of one or more from Plan.bind or bind."
        )
    checked = [launch._for_graph() for launch in given]
    common_ordinal({f"launch {i}": launch._ordinal for i, launch in enumerate(checked)})
    return checked
