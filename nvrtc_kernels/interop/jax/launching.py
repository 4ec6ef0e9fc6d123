"""What a custom call does when it runs.

Its attribute describes the whole call, so it also runs in a process that never lowered it.
"""

import json
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple

from jax.extend.backend import get_backend

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.errors import NoDeviceError, UnsupportedError
from nvrtc_kernels.core.targets import LEAST_CAPABILITY
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.interop.jax.ffi import Frame
from nvrtc_kernels.interop.jax.request import Request
from nvrtc_kernels.plans.dispatch import MOST_FORMS
from nvrtc_kernels.plans.specialization import executable_for
from nvrtc_kernels.runtime.device import Device, current_device, get_device
from nvrtc_kernels.runtime.executable import Executable


class Loaded(NamedTuple):
    executable: Executable
    buffers: list[int]  # the places of those that it takes, among the operands and then the results
    scalars: list[float]


def devices_of(module: Any) -> list[Device]:
    """Those that a module may run on. Loading a kernel later could block a collective."""
    if list(module.platforms) != ["cuda"]:
        raise NoDeviceError(
            f"JAX is compiling for {' and '.join(module.platforms)}, but our kernels run only on "
            "NVIDIA GPUs. Install JAX with CUDA, and put the operands on a GPU."
        )
    devices = [get_device(x.local_hardware_id) for x in get_backend("cuda").local_devices()]
    return [x for x in devices if x.target.capability >= LEAST_CAPABILITY] or devices


def describe(request: Request, operands: Sequence[Tensor], results: Sequence[Tensor]) -> bytes:
    tensors = [
        [(x.buffer, x.dtype.name, x.shape, x.strides, x.starts_with) for x in side]
        for side in (operands, results)
    ]
    return json.dumps([request, *tensors]).encode()


@lru_cache(maxsize=MOST_FORMS)
def load(text: bytes, device: Device) -> Loaded:
    fields, *sides = json.loads(text)
    request, (operands, results) = Request(*fields), ([_tensor(*x) for x in each] for each in sides)
    call = request.call(operands)
    tensors = [request.as_ours(x) for x in (*call.arrays.values(), *results)]
    buffers = [*request.places(len(operands)).values()]
    buffers += range(len(operands), len(operands) + len(results))
    executable = executable_for(request.spec_type, call, tensors, device)
    return Loaded(executable, buffers, list(call.scalars.values()))


def launch(frame: Frame) -> None:
    executable, buffers, scalars = load(frame.attribute, current_device())
    addresses = frame.addresses
    if reduce(or_, addresses) % ALIGNMENT:
        raise UnsupportedError(f"XLA gave an array that is not aligned to {ALIGNMENT} bytes.")
    if frame.last_length < executable.workspace_bytes:
        raise UnsupportedError(
            "The function was compiled with less scratch memory than it now needs, for another "
            "GPU, release or tuning record. Compile it again."
        )
    executable.run([addresses[i] for i in buffers] + scalars, frame.stream(), addresses[-1])


def _tensor(name: str, dtype: str, shape: Any, strides: Any, starts_with: str | None) -> Tensor:
    return Tensor(name, parse_dtype(dtype), tuple(shape), tuple(strides), starts_with=starts_with)
