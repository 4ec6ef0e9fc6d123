"""A call whose checks, descriptors and results are ready, so that it can be repeated cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from numpy.typing import NDArray

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.runtime import graphs, retention, streams
from nvrtc_kernels.runtime.arrays.intake import Operands, default_stream
from nvrtc_kernels.runtime.arrays.plain import DeviceArray
from nvrtc_kernels.runtime.commands import Command
from nvrtc_kernels.runtime.device import current_context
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


class DeviceLaunch(Launch):
    def __init__(
        self,
        executable: Executable,
        operands: Operands,
        values: list[Any],
        results: Any,
        workspace: int | None,
    ) -> None:
        self._executable = executable
        self._operands = operands
        self._values = values
        self._results = results
        self._workspace = workspace
        self._run = executable.run
        self._context = executable.device.context
        self._device = executable.device
        self._ordinal = executable.device.ordinal
        self._current_stream = operands.ordered_by and operands.ordered_by.current_stream

    @property
    def workspace_bytes(self) -> int:
        return self._executable.program.workspace_bytes

    def __call__(self, stream: Any = None) -> Any:
        if self._current_stream and int(current_context()[1]) == self._context:
            current = self._current_stream(self._ordinal)
            if stream is None or streams.stream_handle(stream) == current:
                self._run(self._values, current, self._workspace)
                return self._results
        with self._device:
            self._run_and_guard_operands(stream)
        return self._results

    def _for_graph(self) -> Self:
        return self

    @property
    def _unsupplied_bytes(self) -> int:
        return self.workspace_bytes if self._workspace is None else 0

    def _commands(self, scratch: int) -> list[Command]:
        return self._executable.commands(self._values, self._workspace or scratch)

    def _write_graph(self, graph: Any, write: Callable[[int, list[Command]], None]) -> None:
        handle = graphs.graph_handle(graph)
        with self._device:
            scratch = LastingScratch(self._device, self._unsupplied_bytes)
            write(handle, self._commands(scratch.address))
            retention.replace_retained(handle, (self, scratch))

    def _run_and_guard_operands(self, stream: Any) -> None:
        usual = default_stream(self._operands.library, self._ordinal)
        handle = usual if stream is None else streams.stream_handle(stream)
        self._run(self._values, handle, self._workspace)
        if streams.is_capturing(handle):
            return
        if not self._current_stream:
            streams.synchronize(handle)
        elif handle != usual:
            # The library frees memory in its current stream's order, and knows nothing of this one.
            streams.hold_until_done(self._device, handle, self)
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
        handle = streams.DEFAULT_STREAM if stream is None else streams.stream_handle(stream)
        with self._on_device._device:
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
