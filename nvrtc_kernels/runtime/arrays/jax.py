"""JAX arrays. They are read through DLPack."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.runtime.arrays.library import Allocator, Library
from nvrtc_kernels.runtime.device import Device


def require_kept_dtype(result: Tensor) -> None:
    """Without x64, JAX would make a smaller array."""
    if (made := jax.dtypes.canonicalize_dtype(result.dtype.numpy)) != result.dtype.numpy:
        raise UnsupportedError(
            f"{result.buffer} would be {result.dtype}, but JAX makes that {made}. "
            "Set jax_enable_x64, or ask for another out_dtype."
        )


class Jax(Library):
    immutable = True

    def require_concrete(self, name: str, array: Any) -> None:
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedError(
                f"{name} is a JAX tracer. Call this outside jit, grad and vmap, or use the "
                "functions in nvrtc_kernels.interop.jax."
            )
        if array.is_deleted():
            raise SpecError(f"{name} is a JAX array that was deleted or donated. Give a live one.")
        if len(array.devices()) > 1:
            raise UnsupportedError(
                f"{name} is sharded over {len(array.devices())} devices. Put it on one GPU."
            )

    def result_layout(self, wanted: Tensor) -> Tensor:
        """JAX arrays are always row-major."""
        return replace(wanted, strides=Tensor.dense("", wanted.dtype, wanted.shape).strides)

    def allocator(self, tensor: Tensor, device: Device) -> Allocator:
        gpus = jax.local_devices(backend="gpu")
        gpu = next(each for each in gpus if each.local_hardware_id == device.ordinal)

        def allocate() -> tuple[Any, int]:
            require_kept_dtype(tensor)  # x64 can be switched at any time
            # Nobody else has seen this array yet, so it is safe to write.
            with jax.ensure_compile_time_eval():  # inside jit, it would be a tracer
                result = jnp.zeros(tensor.shape, tensor.dtype.numpy, device=gpu)
            return result.block_until_ready(), result.unsafe_buffer_pointer()

        return allocate
