"""`bind`: a launch of the user's own kernel."""

from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import UINT8
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_count, parse_counts
from nvrtc_kernels.core.kernel import MOST_BLOCKS, Dim3, Kernel, Variant
from nvrtc_kernels.core.params import declare_params
from nvrtc_kernels.core.program import Argument, KernelStep, Program
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.custom.arguments import sort_arguments, written_arguments
from nvrtc_kernels.ops.custom.tensor_map import TensorMap
from nvrtc_kernels.plans.launch import Bound, DeviceLaunch, HostLaunch, Launch
from nvrtc_kernels.runtime.arrays import host, intake
from nvrtc_kernels.runtime.arrays.library import tensor_of
from nvrtc_kernels.runtime.arrays.plain import DeviceArray
from nvrtc_kernels.runtime.device import Device, current_device, device_of_stream
from nvrtc_kernels.runtime.executable import Executable

_MOST_THREADS = (1024, 1024, 64)
_MOST_IN_CLUSTER = (8, 8, 8)


def bind(
    kernel: Kernel,
    *arguments: Any,
    grid: int | tuple[int, ...],
    block: int | tuple[int, ...],
    cluster: int | tuple[int, ...] | None = None,
    shared_bytes: int = 0,
) -> Launch:
    """Checks the arguments against the kernel's parameters, and returns a launch.

    An array is passed as its address, and None as a null pointer. NumPy scalars and records, ctypes
    values and bytes are passed by value. `grid` counts blocks.
    """
    if not isinstance(kernel, Kernel):
        raise SpecError(f"kernel is a {type(kernel).__name__}. Give one from compile.")
    types, values, arrays = sort_arguments(kernel, arguments)
    blocks = _dims(grid, "grid", MOST_BLOCKS)
    variant = Variant(
        kernel.name,
        template="",
        traits=kernel.id,
        params=declare_params(**types),
        threads=_dims(block, "block", _MOST_THREADS, product=_MOST_THREADS[0]),
        shared_bytes=parse_count(shared_bytes, "shared_bytes", least=0),
        is_ours=False,
    )
    sizes = _dims(1 if cluster is None else cluster, "cluster", _MOST_IN_CLUSTER, product=8)
    if any(count % size for count, size in zip(blocks, sizes, strict=True)):
        raise SpecError(
            f"grid is {grid}, and cluster is {cluster}. Make the grid a multiple of it."
        )
    step = KernelStep(variant, blocks, values, sizes)
    maps = {name: x for name, x in zip(types, arguments, strict=True) if isinstance(x, TensorMap)}
    if not (arrays and intake.all_on_host(arrays)):
        return _bind_on_device(kernel, step, arrays, maps)

    described = {name: maps[name]._describe(host.describe(name, arrays[name])) for name in maps}
    copies = _mirrors(arrays)
    mirrors = {name: mirror for name, (_, mirror) in copies.items()}
    launch = _bind_on_device(kernel, replace(step, arguments={**values, **described}), mirrors, {})
    pairs = list(copies.values())
    return HostLaunch(launch, pairs, [(x, mirror) for x, mirror in pairs if x.flags.writeable])


def _bind_on_device(
    kernel: Kernel, step: KernelStep, arrays: dict[str, Any], maps: dict[str, TensorMap]
) -> DeviceLaunch:
    operands = intake.take_operands(arrays, None)
    arguments: dict[str, Argument] = {name: Tensor(name, UINT8, (), ()) for name in arrays}
    for form in operands.forms:
        if form[0] in maps:
            arguments[form[0]] = maps[form[0]]._describe(tensor_of(form))
    program = Program([replace(step, arguments={**arguments, **step.arguments})])

    @cache
    def executable_on(device: Device) -> Executable:
        with device:
            device.load(kernel, step.variant)
            return Executable.of(program, device, list(arrays), operands.library)

    ordinal = operands.forms[0][4] if arrays else current_device().ordinal
    device = device_of_stream(ordinal, intake.default_stream(operands.library, ordinal))
    bound = Bound(arrays, written_arguments(kernel), operands.addresses)
    return DeviceLaunch(executable_on, device, operands, bound)


def _mirrors(arrays: dict[str, NDArray[Any]]) -> dict[str, tuple[NDArray[Any], DeviceArray]]:
    """Each array's bytes, and room for them on the GPU. One that is given twice has one mirror."""
    copies: dict[str, tuple[NDArray[Any], DeviceArray]] = {}
    for name, array in arrays.items():
        if not array.flags.forc or array.dtype.hasobject:
            raise SpecError(f"{name} is not contiguous numbers. Copy it, or use a device array.")
        flat = array.reshape(-1, order="A").view(np.uint8)
        for other, (seen, mirror) in copies.items():
            if (seen.ctypes.data, seen.size) == (flat.ctypes.data, flat.size):
                copies[name] = flat, mirror
                break
            if np.may_share_memory(seen, flat):
                raise SpecError(f"{name} overlaps {other}. Use device arrays for that.")
        else:
            copies[name] = flat, host.empty_mirror(host.describe(name, flat), current_device())
    return copies


def _dims(given: Any, field: str, most: Dim3, product: int | None = None) -> Dim3:
    sizes = given if isinstance(given, tuple | list) else (given,)
    x, y, z, *_ = *parse_counts(sizes, field, (3, 2, 1)), 1, 1
    if x > most[0] or y > most[1] or z > most[2] or x * y * z > (product or prod(most)):
        in_all = f", and {product} in all" if product else ""
        raise SpecError(f"{field} is {given}. Keep it within {most}{in_all}.")
    return x, y, z
