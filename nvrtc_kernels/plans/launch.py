"""A call whose checks, descriptors and results are ready, so that it can be repeated cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.runtime import graphs, retention, streams
from nvrtc_kernels.runtime.arrays.intake import Operands, default_stream, watch
from nvrtc_kernels.runtime.arrays.plain import DeviceArray
from nvrtc_kernels.runtime.commands import Command
from nvrtc_kernels.runtime.device import (
    Device,
    current_context,
    device_of_stream,
    get_device,
    stream_context,
)
from nvrtc_kernels.runtime.executable import Executable
from nvrtc_kernels.runtime.scratch import LastingScratch


class Launch(ABC):
    """What binding returns. It keeps its operands alive, and reads them anew on every call."""

    @abstractmethod
    def __call__(self, stream: Any = None) -> Any:
        """Runs on `stream`, by default the operands' library's current one. Returns the results."""

    @property
    @abstractmethod
    def workspace_bytes(self) -> int:
        """The scratch memory that each run needs on the device."""

    def populate_graph(self, graph: Any) -> None:
        """Adds this launch's nodes to an empty CUgraph, which then keeps its operands alive."""
        self._for_graph()._write_graph(graph, graphs.populate)

    def update_graph(self, graph: Any) -> None:
        """Takes the place of the launch that populated `graph`, if their steps are the same."""
        self._for_graph()._write_graph(graph, graphs.update)

    @abstractmethod
    def _for_graph(self) -> "DeviceLaunch": ...


class Bound(NamedTuple):
    """What one call adds to an executable."""

    arrays: dict[str, Any]
    written: set[str]
    values: list[Any]
    results: Any = None
    workspace: int | None = None


class DeviceLaunch(Launch):
    """`executable_on` serves any context, since a launch may be called in another than `device`."""

    def __init__(
        self,
        executable_on: Callable[[Device], Executable],
        device: Device,
        operands: Operands,
        bound: Bound,
    ) -> None:
        self._executable_on, self._executable = executable_on, executable_on(device)
        self._operands, self._bound = operands, bound
        self._values, self._results, self._workspace = bound[2:]
        self._watch = watch(bound.arrays, bound.written)
        self._run = self._executable.run
        self._ordinal, self._context = device.ordinal, device.context
        # Only the primary context lasts, so only its handle can be trusted.
        warm = device is get_device(device.ordinal) and operands.ordered_by
        self._current_stream = warm.current_stream if warm else None
        self._enqueue: Callable[[], Any] | None = None
        # One kernel whose blocks share no scratch memory is right on any part of the GPU.
        self._is_lone = not self.workspace_bytes and len(self._executable.packing.steps) == 1

    @property
    def workspace_bytes(self) -> int:
        return self._executable.workspace_bytes

    def __call__(self, stream: Any = None) -> Any:
        if self._watch:
            self._watch.before_run()
        if current_stream := self._current_stream:
            current = current_stream(self._ordinal)
            if stream is None or streams.stream_handle(stream) == current:
                # Asking for the context costs more than letting the driver refuse a wrong one.
                if not current and (enqueue := self._enqueue) and not enqueue()[0]:
                    return self._results
                if int(current_context()[1]) == self._context and (
                    not current or int(stream_context(current)[1] or 0) == self._context
                ):
                    self._run(self._values, current, self._workspace)
                    if self._is_lone and not current and not self._enqueue:
                        # The command owns the arguments that `enqueue` points to, so it is kept.
                        (self._command,) = self._executable.commands(self._values, 0)
                        self._enqueue = self._command.enqueue
                    return self._results
        self._run_and_guard_operands(stream)
        return self._results

    def _for_graph(self) -> Self:
        if self._watch:
            self._watch.require_unmoved()
        return self

    def _place(self, stream: Any = None) -> tuple[Device, int]:
        """The context and the stream that it would run in."""
        usual = default_stream(self._operands.library, self._ordinal)
        handle = usual if stream is None else streams.stream_handle(stream)
        return device_of_stream(self._ordinal, handle), handle

    def _unsupplied_bytes(self, device: Device) -> int:
        """In a context with fewer SMs, it may need more than the caller's workspace holds."""
        needed = self._executable_on(device).workspace_bytes
        return needed if self._workspace is None or needed > self.workspace_bytes else 0

    def _commands(self, device: Device, scratch: int) -> list[Command]:
        workspace = scratch if self._unsupplied_bytes(device) else self._workspace or 0
        return self._executable_on(device).commands(self._values, workspace)

    def _write_graph(self, graph: Any, write: Callable[[int, list[Command]], None]) -> None:
        handle, (device, _) = graphs.graph_handle(graph), self._place()
        size = self._unsupplied_bytes(device)
        scratch = LastingScratch(self._operands.library, self._ordinal, size)
        with device:
            write(handle, self._commands(device, scratch.address))
            retention.replace_retained(handle, (self, scratch))

    def _run_and_guard_operands(self, stream: Any) -> None:
        (device, handle), library = self._place(stream), self._operands.library
        is_usual = handle == default_stream(library, self._ordinal)
        takes_scratch = self._unsupplied_bytes(device) > 0
        with device:
            is_captured = streams.is_capturing(handle)
            blocks = not is_captured and not self._operands.ordered_by
            if blocks and device is not (primary := get_device(self._ordinal)):
                with primary:  # where DLPack's producers left their work
                    streams.synchronize(streams.DEFAULT_STREAM)
            allocates_elsewhere = takes_scratch and not is_usual
            with library.allocating_on(handle, device) if allocates_elsewhere else nullcontext():
                workspace = None if takes_scratch else self._workspace
                self._executable_on(device).run(self._values, handle, workspace)
            if blocks:
                streams.synchronize(handle)
            elif not is_usual and not is_captured:
                # The library frees memory in its current stream's order, and knows nothing of this.
                streams.hold_until_done(device, handle, self)
                streams.release_finished()


class HostLaunch(Launch):
    """Copies NumPy operands in, runs on their mirrors, and copies the results out."""

    def __init__(
        self,
        on_device: DeviceLaunch,
        inputs: list[tuple[NDArray[Any], DeviceArray]],
        results: list[tuple[NDArray[Any] | None, DeviceArray]],
        package: Callable[[list[Any]], Any] = lambda results: None,
    ) -> None:
        self._package = package
        self._on_device = on_device
        self._inputs = inputs
        self._results = results

    @property
    def workspace_bytes(self) -> int:
        return self._on_device.workspace_bytes

    def _for_graph(self) -> DeviceLaunch:
        raise UnsupportedError("NumPy operands cannot be in a graph. Use device arrays.")

    def __call__(self, stream: Any = None) -> Any:
        device, handle = self._on_device._place(stream)
        with device:
            if streams.is_capturing(handle):
                raise UnsupportedError("NumPy operands cannot be captured. Use device arrays.")
        for array, mirror in self._inputs:
            mirror._write(array, handle)
        self._on_device(handle)
        results = []
        for given, mirror in self._results:
            values = mirror._read(handle)
            if given is not None:
                given[...] = values
            results.append(values if given is None else given)
        return self._package(results)
