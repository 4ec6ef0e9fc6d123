"""Takes a call from its arrays to a launch, doing as little as it can for each.

The work is kept at three levels. A signature, which is a call without its sizes, is checked and
lowered once on symbols. A form, which adds the shapes and strides, replays that in microseconds.
Each call then only writes its addresses and scalars.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any
from weakref import WeakSet

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.memo import Memo
from nvrtc_kernels.core.options import Call
from nvrtc_kernels.core.scaled import join_results
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.plans import recorder
from nvrtc_kernels.plans.launch import Bound, DeviceLaunch, HostLaunch, Launch
from nvrtc_kernels.plans.prepared import Prepared
from nvrtc_kernels.plans.specialization import Signature, Specializations, specs_of
from nvrtc_kernels.plans.validation import (
    OverlapGuard,
    checked_results,
    possible_overlaps,
    require_writable,
)
from nvrtc_kernels.plans.workspace import workspace_address
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.arrays import host, intake
from nvrtc_kernels.runtime.arrays.library import Form
from nvrtc_kernels.runtime.device import (
    Device,
    current_context,
    current_device,
    device_of_stream,
    get_device,
    stream_context,
)
from nvrtc_kernels.runtime.executable import Executable

MOST_FORMS, MOST_SIGNATURES = 4096, 256

_dispatchers: "WeakSet[Dispatcher]" = WeakSet()


def forget_all_forms() -> None:
    """So that later calls choose their kernels again."""
    for dispatcher in list(_dispatchers):
        for memo in dispatcher._memos:
            memo.clear()


@contextmanager
def watching_specs() -> Iterator[list[tuple[Spec, Any]]]:
    """A list that gets the spec and the config of every call meanwhile."""
    forget_all_forms()
    entries: list[tuple[Spec, Any]] = []
    recorder.watchers.append(entries)
    try:
        yield entries
    finally:
        recorder.watchers[:] = [each for each in recorder.watchers if each is not entries]


class Dispatcher:
    """Serves a plan's spec, or a function whose calls each imply a spec of this kind."""

    def __init__(self, spec: Spec | type[Spec]) -> None:
        self._spec = spec
        self._signatures = Memo[Specializations](MOST_SIGNATURES)
        self._forms = Memo[Prepared](MOST_FORMS)
        self._seen = Memo[bool](MOST_FORMS)  # the hashes of forms that have been replayed
        self._memos: list[Memo[Any]] = [self._signatures, self._forms]
        _dispatchers.add(self)

    def call(self, call: Call, config: Any, stream: Any) -> Any:
        """The warm path: a signature seen before, from one library, on its current stream."""
        arrays, scalars, options = call
        library = intake.stream_libraries.get(type(next(iter(arrays.values()))))
        if library and (seen := library.inspect(arrays)):
            values, forms = seen
            head = library, options, config, None
            try:
                prepared = self._forms.get((head, *forms)) or self._replay(head, forms)
            except TypeError:  # an unhashable argument, which binding explains
                prepared = None
            if prepared and int(current_context()[1]) == prepared.context:
                current = library.current_stream(forms[0][4])
                if (stream is None or streams.stream_handle(stream) == current) and (
                    not current or int(stream_context(current)[1] or 0) == prepared.context
                ):
                    results = prepared.complete(arrays, values, scalars)
                    if given := prepared.results.given:
                        library.mark_written([arrays[name] for name in given])
                    prepared.executable.run(values, current)
                    if streams.held:
                        streams.release_finished()
                    return results
        return intake.outside_dynamo(Dispatcher._bind_and_run)(self, call, config, stream)

    def new_memo(self) -> Memo[Any]:
        """For what is made from `known`, and must be forgotten with it."""
        self._memos.append(Memo(MOST_FORMS))
        return self._memos[-1]

    def known(self, call: Call) -> Prepared | None:
        """What the warm path would find ready for a call with no config."""
        library = intake.stream_libraries.get(type(next(iter(call.arrays.values()))))
        seen = library.inspect(call.arrays) if library else None
        try:
            return (
                self._forms.get(((library, call.options, None, None), *seen[1])) if seen else None
            )
        except TypeError:
            return None

    def _bind_and_run(self, call: Call, config: Any, stream: Any) -> Any:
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
        signature = Signature(
            self._spec, call.options, tuple(call.scalars), config, library, device
        )
        prepared = self._prepare(signature, operands.forms)
        require_writable(prepared.results.names, operands.read_only)
        needed = prepared.executable.workspace_bytes

        @cache
        def executable_on(other: Device) -> Executable:
            if other is device:
                return prepared.executable
            return self._prepare(signature._replace(device=other), operands.forms).executable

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
            {*prepared.results.names, "workspace"},
            values,
            results,
            address,
        )
        return DeviceLaunch(executable_on, device, operands, bound)

    def _bind_on_host(self, call: Call, config: Any, workspace: Any) -> HostLaunch:
        tensors = host.describe_all(call.arrays)
        spec = next(iter(specs_of(self._spec, tensors, call.options)))
        spec._check_config(config)
        names = [result.buffer for result in checked_results(spec, tensors, call.options)]
        fixed = [name for name, array in call.arrays.items() if not array.flags.writeable]
        require_writable(names, dict.fromkeys(fixed, intake.READ_ONLY))
        guard = OverlapGuard(possible_overlaps(tensors, names), lambda: tensors, spec._in_place)
        guard.check([x.ctypes.data for x in call.arrays.values()])

        device = current_device()
        views = host.views_among({x: tensors[x] for x in tensors if x not in names})
        mirrors = {x: host.empty_mirror(tensors[x], device) for x in tensors if x not in views}
        inputs = [(call.arrays[x], mirror) for x, mirror in mirrors.items() if x not in names]
        for name, whole in views.items():
            mirrors[name] = host.first_columns(mirrors[whole], tensors[name].shape[-1])
        mirrors = {name: mirrors[name] for name in tensors}
        launch = self._bind_on_device(call._replace(arrays=mirrors), config, None, workspace)
        wrapper = spec._result_wrapper(call.options)

        def package(results: list[Any]) -> Any:
            arrays = call.arrays | dict(zip(names, results, strict=True))
            return join_results(arrays, names, wrapper, spec._returns_tuple)

        return HostLaunch(
            launch,
            inputs=inputs,
            results=[(call.arrays.get(name), mirrors[name]) for name in names],
            package=package,
        )

    def _prepare(self, signature: Signature, forms: Sequence[Form]) -> Prepared:
        device = signature.device
        context = None if device is get_device(device.ordinal) else device
        head = signature.library, signature.options, signature.config, context
        try:
            hash(head)
        except TypeError:  # then it cannot be kept, and is most likely refused
            return Specializations(signature, forms).trace(forms)
        with device:
            if prepared := self._forms.get((head, *forms)) or self._replay(head, forms):
                return prepared
        key = _without_sizes(head, forms)
        known = self._signatures.get(key) or Specializations(signature, forms)
        prepared = known.trace(forms)
        self._signatures.add(key, known)
        return self._forms.add((head, *forms), prepared)

    def _replay(self, head: Hashable, forms: Sequence[Form]) -> Prepared | None:
        known = self._signatures.get(_without_sizes(head, forms))
        if not (prepared := known.replay(forms) if known else None):
            return None
        # Many forms never come again. Keeping those would evict others, and wake the collector.
        if (digest := hash(key := (head, *forms))) in self._seen:
            self._forms.add(key, prepared)
        else:
            self._seen.add(digest, True)
        return prepared


def _without_sizes(head: Hashable, forms: Sequence[Form]) -> Hashable:
    return head, *[(x[0], len(x[1]), x[3], x[4], x[5]) for x in forms]
