"""Takes a call from its arrays to a launch, and remembers each form of call that it has seen."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakSet

from nvrtc_kernels.core.errors import CacheMissError, UnsupportedError
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.scaled import join_results
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.tensor import Tensors
from nvrtc_kernels.plans.launch import Bound, DeviceLaunch, HostLaunch, Launch
from nvrtc_kernels.plans.prepared import Prepared
from nvrtc_kernels.plans.validation import OverlapGuard, checked_results, require_writable
from nvrtc_kernels.plans.workspace import workspace_address
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.arrays import host, intake
from nvrtc_kernels.runtime.arrays.library import tensor_of
from nvrtc_kernels.runtime.device import (
    Device,
    current_context,
    current_device,
    device_of_stream,
    stream_context,
)

MOST_FORMS = 4096

# From a call's tensors and options, the specs that it lies within, best first.
SpecFinder = Callable[[Tensors, Options], Iterable[Spec]]

_dispatchers: "WeakSet[Dispatcher]" = WeakSet()


def forget_all_forms() -> None:
    """So that later calls choose their kernels again."""
    for dispatcher in list(_dispatchers):
        dispatcher._prepared.clear()


class Dispatcher:
    def __init__(self, find_specs: SpecFinder) -> None:
        self._find_specs = find_specs
        self._prepared: dict[Hashable, Prepared] = {}
        _dispatchers.add(self)

    def call(self, call: Call, config: Any, stream: Any) -> Any:
        """The warm path: a form seen before, from one library, on its current stream."""
        arrays, scalars, options = call
        library = intake.stream_libraries.get(type(next(iter(arrays.values()))))
        if library and (seen := library.inspect(arrays)):
            values, forms = seen
            try:
                prepared = self._prepared.get((library, options, config, *forms))
            except TypeError:  # an unhashable argument, which binding explains
                prepared = None
            if prepared and prepared.warm and int(current_context()[1]) == prepared.context:
                current = library.current_stream(prepared.ordinal)
                if (stream is None or streams.stream_handle(stream) == current) and (
                    not current or int(stream_context(current)[1]) == prepared.context
                ):
                    results = prepared.complete(arrays, values, scalars)
                    if prepared.given_results:
                        library.mark_written([arrays[name] for name in prepared.given_results])
                    prepared.warm.run(values, current)
                    if streams.held:
                        streams.release_finished()
                    return results
        handle = None if stream is None else streams.stream_handle(stream)
        return self.bind(call, config, handle, run_once=True)(handle)

    def bind(
        self,
        call: Call,
        config: Any,
        stream: int | None = None,
        workspace: Any = None,
        run_once: bool = False,
    ) -> Launch:
        if intake.all_on_host(call.arrays):
            return self._bind_on_host(call, config, workspace)
        return self._bind_on_device(call, config, stream, workspace, run_once)

    def _bind_on_device(
        self, call: Call, config: Any, stream: int | None, workspace: Any, run_once: bool = False
    ) -> DeviceLaunch:
        operands = intake.take_operands(call.arrays, stream, may_copy=run_once)
        library, ordinal, values = operands.library, operands.forms[0][4], list(operands.addresses)
        usual = intake.default_stream(library, ordinal)
        stream = usual if stream is None else stream
        device = device_of_stream(ordinal, stream)
        prepared = self._prepare(call, config, operands, device)
        require_writable(prepared.results, operands.read_only)
        needed = prepared.executable_on(device).program.workspace_bytes
        address = None if workspace is None else workspace_address(workspace, needed, operands)
        with device:
            if run_once and not operands.ordered_by and streams.is_capturing(stream):
                raise UnsupportedError(
                    "A call on these arrays must finish before it returns, so it cannot be "
                    "captured. Use PyTorch or CuPy arrays, or capture a launch from Plan.bind."
                )
            with nullcontext() if stream == usual else library.allocating_on(stream, device):
                results = prepared.complete(call.arrays, values, call.scalars)
        bound = Bound(
            call.arrays | {"workspace": workspace},
            {*prepared.results, "workspace"},
            values,
            results,
            address,
        )
        return DeviceLaunch(prepared.executable_on, device, operands, bound)

    def _bind_on_host(self, call: Call, config: Any, workspace: Any) -> HostLaunch:
        tensors = {name: host.describe(name, array) for name, array in call.arrays.items()}
        spec = next(iter(self._find_specs(tensors, call.options)))
        spec._check_config(config)
        names = [result.buffer for result in checked_results(spec, tensors, call.options)]
        fixed = [name for name, array in call.arrays.items() if not array.flags.writeable]
        require_writable(names, dict.fromkeys(fixed, intake.READ_ONLY))
        OverlapGuard(spec, tensors, names).check([x.ctypes.data for x in call.arrays.values()])

        device = current_device()
        mirrors = {name: host.empty_mirror(tensor, device) for name, tensor in tensors.items()}
        launch = self._bind_on_device(call._replace(arrays=mirrors), config, None, workspace)
        scaled = spec._result_scale_layout(call.options)

        def package(results: list[Any]) -> Any:
            return join_results(call.arrays | dict(zip(names, results, strict=True)), names, scaled)

        return HostLaunch(
            launch,
            inputs=[(x, mirrors[name]) for name, x in call.arrays.items() if name not in names],
            results=[(call.arrays.get(name), mirrors[name]) for name in names],
            package=package,
        )

    def _prepare(
        self, call: Call, config: Any, operands: intake.Operands, device: Device
    ) -> Prepared:
        key = (operands.library, call.options, config, *operands.forms)
        with suppress(KeyError, TypeError):
            return self._prepared[key]
        tensors = {form[0]: tensor_of(form) for form in operands.forms}
        misses = []
        # A later spec serves only when compiling is off, and the better ones were not built.
        for spec in self._find_specs(tensors, call.options):
            try:
                prepared = Prepared(spec, config, tensors, call, operands.library, device)
            except CacheMissError as miss:
                misses.append(miss)
                continue
            if len(self._prepared) >= MOST_FORMS:
                # Forgetting is cheap, since kernels stay loaded, and keeps the warm path lock-free.
                self._prepared.clear()
            with suppress(TypeError):
                self._prepared[key] = prepared
            return prepared
        raise misses[0]
