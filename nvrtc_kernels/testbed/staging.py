"""Puts a sample on the GPU, with its results poisoned and fenced by guard bytes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import UINT8
from nvrtc_kernels.core.scaled import Scaled, ScaleLayout, join_results, scale_name
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.weights.packed import PackedWeights
from nvrtc_kernels.plans.launch import Launch
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.runtime import memory, streams
from nvrtc_kernels.runtime.arrays import host
from nvrtc_kernels.runtime.arrays.plain import DeviceArray
from nvrtc_kernels.runtime.device import Device

_GUARD_BYTES = 4096
_POISON = 0xFF  # all ones is a NaN in every float dtype


class GuardedResult:
    def __init__(self, tensor: Tensor, device: Device) -> None:
        self._end = _GUARD_BYTES + tensor.span[1]
        self._allocation = memory.Allocation(device, self._end + _GUARD_BYTES)
        self.array = DeviceArray(tensor, self._allocation, _GUARD_BYTES)

    def poison(self) -> None:
        with self._allocation.device:
            stream = streams.DEFAULT_STREAM
            memory.fill(self._allocation.address, _POISON, self._allocation.size, stream)
            streams.synchronize(stream)

    def read(self) -> NDArray[Any]:
        return self.array._read()

    def guards_intact(self) -> bool:
        guard = Tensor.dense("guard", UINT8, (_GUARD_BYTES,))
        guards = (DeviceArray(guard, self._allocation, start)._read() for start in (0, self._end))
        return all((each == _POISON).all() for each in guards)


class Staged:
    """A sample's buffers, which any number of plans may be bound to."""

    def __init__(self, sample: Sample, device: Device) -> None:
        self.sample = sample
        call = sample.spec._call(**sample.arguments)
        tensors = host.describe_all(call.arrays)
        results = sample.spec._results(tensors, call.options)
        self.results = {tensor.buffer: GuardedResult(tensor, device) for tensor in results}
        arrays = {name: result.array for name, result in self.results.items()}
        wrapper = sample.spec._result_wrapper(call.options)
        if sample.result_scale is not None:
            wrapper = ScaleLayout()
            arrays[scale_name("out")] = _to_device(sample.result_scale, device)
        self._arguments = {name: _to_device(x, device) for name, x in sample.arguments.items()}
        for name, whole in host.views_among(tensors).items():
            if name in self._arguments:
                self._arguments[name] = _as_view(self._arguments[name], self._arguments[whole])
        self._arguments["out"] = join_results(arrays, list(self.results), wrapper)

    def bind(self, plan: Plan) -> Launch:
        return plan.bind(**self._arguments)


def _to_device(value: Any, device: Device) -> Any:
    if isinstance(value, dict):
        return {name: _to_device(each, device) for name, each in value.items()}
    if isinstance(value, tuple) and _are_interleaved(value):
        whole = host.to_device(np.stack(value, -1), device)
        view = whole._tensor.permuted(range(value[0].ndim))
        return tuple(DeviceArray(view, whole._allocation, i * view.dtype.size) for i in (0, 1))
    if isinstance(value, tuple):
        return tuple(_to_device(each, device) for each in value)
    if isinstance(value, PackedWeights):
        return replace(value, _bytes=host.to_device(value._bytes, device))
    if isinstance(value, Scaled):
        parts = {name: host.to_device(getattr(value, name), device) for name in ("data", "scale")}
        return replace(value, **parts)  # type: ignore[arg-type]
    return host.to_device(value, device) if isinstance(value, np.ndarray) else value


def _as_view(copy: Any, whole: Any) -> Any:
    if isinstance(copy, Scaled):
        return replace(copy, data=_as_view(copy.data, whole.data))
    return host.first_columns(whole, copy.shape[-1])


def _are_interleaved(values: tuple[Any, ...]) -> bool:
    starts = [x.ctypes.data for x in values if isinstance(x, np.ndarray)]
    return len(starts) == 2 and starts[1] - starts[0] == values[0].itemsize
