"""All the work of a call that does not depend on its addresses and scalars, done once."""

from contextlib import suppress
from functools import cache
from typing import Any

from nvrtc_kernels.core.errors import CacheMissError, SpecError, UnsupportedError
from nvrtc_kernels.core.options import Call
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.scaled import join_results
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.tensor import Tensors
from nvrtc_kernels.plans import tuning
from nvrtc_kernels.plans.build import build_variant
from nvrtc_kernels.plans.recorder import record
from nvrtc_kernels.plans.validation import OverlapGuard, checked_results
from nvrtc_kernels.runtime.arrays.library import Library
from nvrtc_kernels.runtime.device import Device, get_device
from nvrtc_kernels.runtime.executable import Executable


class Prepared:
    """Its executable takes the given arrays' addresses, then the new results', then the scalars."""

    def __init__(
        self,
        spec: Spec,
        config: Any,
        tensors: Tensors,
        call: Call,
        library: Library,
        device: Device,
    ) -> None:
        spec._check_config(config)
        results = checked_results(spec, tensors, call.options)
        self.results = [result.buffer for result in results]
        self._scaled = spec._result_scale_layout(call.options)
        new = {r.buffer: library.result_layout(r) for r in results if r.buffer not in tensors}
        self.guard = OverlapGuard(spec, tensors, self.results)
        self.given_results = [name for name in self.results if name in tensors]
        self.ordinal, primary = device.ordinal, get_device(device.ordinal)
        self.context = primary.context
        self.warm: Executable | None = None  # that of the primary context
        options, inputs = call.options, [*tensors, *new, *call.scalars]

        @cache
        def executable_on(device: Device) -> Executable:
            with device:
                program = _load_best(spec, config, {**tensors, **new}, options, device)
            executable = Executable(program, device, inputs, library)
            self.warm = executable if device is primary else self.warm
            return executable

        self.executable_on = executable_on
        executable_on(device)
        with device:
            self._allocators = [(name, library.allocator(t, primary)) for name, t in new.items()]

    def complete(self, arrays: dict[str, Any], values: list[Any], scalars: dict[str, float]) -> Any:
        """Adds the new results and the scalars to a call, and returns what the function will."""
        if self.guard.pairs:
            self.guard.check(values)
        for name, allocate in self._allocators:
            arrays[name], address = allocate()
            values.append(address)
        if scalars:
            values += scalars.values()
        names = self.results
        if len(names) == 1 and not self._scaled:
            return arrays[names[0]]
        return join_results(arrays, names, self._scaled)


def _load_best(spec: Spec, config: Any, tensors: Tensors, options: Any, device: Device) -> Program:
    device.require_ampere()
    if config is None and (tuned := tuning.look_up(spec, tensors, device.name)):
        # It gives way if it is not built and compiling is off, or cannot take these operands.
        with suppress(CacheMissError, SpecError, UnsupportedError):
            program = _load(spec, tuned, tensors, options, device)
            record(spec, None, device.target)
            return program
    return _load(spec, config, tensors, options, device)


def _load(spec: Spec, config: Any, tensors: Tensors, options: Any, device: Device) -> Program:
    program = spec._lower(tensors, options, device.target, config)
    for variant in program.variants:
        if variant not in device.functions:
            device.load(build_variant(variant, spec, device.target, config), variant)
    record(spec, config, device.target)
    return program
