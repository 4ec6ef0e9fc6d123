"""A context of a GPU, and the kernels loaded into it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from nvrtc_kernels.core.errors import NoDeviceError, SpecError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.targets import LEAST_CAPABILITY, TOO_OLD_REMEDY, target_of_gpu, with_memory
from nvrtc_kernels.runtime.driver import OutsideCapture, check, cu, driver_version
from nvrtc_kernels.runtime.functions import Function, LoadedKernel

_PER_THREAD_STREAM = 2  # like stream 0, it means another stream in each context
_FIRST_WITH_GREEN_CONTEXTS = 12, 4

_lock = threading.RLock()
_devices: dict[int, "Device"] = {}
_others: dict[tuple[int, int], "Device"] = {}  # by handle and id, since handles are reused


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.entered: list[ExitStack] = []


_scopes = _Scopes()


class Device:
    """A GPU's primary context.

    `with device:` makes it current, and then restores the caller's. Nothing done meanwhile can
    ruin a stream capture in another thread.
    """

    def __init__(self, ordinal: int) -> None:
        driver_version()
        if ordinal >= (count := check(cu.cuDeviceGetCount())):
            raise NoDeviceError(f"GPU {ordinal} was asked for, but the driver sees {count}.")
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.name: str = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.target = target_of_gpu(
            10 * major + minor,
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            sm_count=self._attribute("MULTIPROCESSOR_COUNT"),
        )
        # The clock is in kHz, and two bits cross each wire in a cycle.
        bits = (
            2e-3 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH")
        )
        rate = bits / 8 or self.target.memory_rate  # some drivers give no clock
        self.target = with_memory(self.target, rate, self._attribute("L2_CACHE_SIZE"))
        self.functions: dict[Variant, Function] = {}
        self._loaded: dict[str, LoadedKernel] = {}  # by id
        self._loading = threading.Lock()

    def load(self, kernel: Kernel, variant: Variant) -> None:
        """Makes `variant` ready to launch. The context must be current."""
        with self._loading:
            if kernel.id not in self._loaded:
                self._loaded[kernel.id] = LoadedKernel(kernel, self.target)
            self.functions[variant] = Function(self._loaded[kernel.id], variant)

    def require_ampere(self) -> None:
        """For our own kernels. The user's may run on an older GPU."""
        if self.target.capability < LEAST_CAPABILITY:
            raise NoDeviceError(f"The GPU is {self.name} ({self.target.name}). {TOO_OLD_REMEDY}")

    @cached_property
    def context(self) -> int:
        """The primary context, which PyTorch, CuPy and JAX also use."""
        return int(check(cu.cuDevicePrimaryCtxRetain(self.handle)))

    def __enter__(self) -> Self:
        check(cu.cuCtxPushCurrent(self.context))
        _scopes.entered.append(scope := ExitStack())
        scope.callback(cu.cuCtxPopCurrent)
        scope.enter_context(OutsideCapture())
        return self

    def __exit__(self, *_: object) -> None:
        _scopes.entered.pop().close()

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.handle)))


class _OtherContext(Device):
    """One that the caller made, such as a green context, which has only some of the SMs."""

    def __init__(self, ordinal: int, context: int) -> None:
        super().__init__(ordinal)
        self.context = context
        if driver_version() >= _FIRST_WITH_GREEN_CONTEXTS:
            kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            sm_count = check(cu.cuCtxGetDevResource(context, kind)).sm.smCount
            self.target = replace(
                self.target, sm_count=sm_count, is_partition=sm_count < self.target.sm_count
            )


def get_device(ordinal: int) -> Device:
    with _lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def device_of_stream(ordinal: int, stream: int) -> Device:
    """The context that the stream's work runs in. Stream 0 is that of the current context."""
    primary, is_default = get_device(ordinal), stream in (0, _PER_THREAD_STREAM)
    context = int(check(current_context() if is_default else stream_context(stream)))
    if context in (0, primary.context):
        return primary
    check(cu.cuCtxPushCurrent(context))
    found = cu.cuCtxGetDevice()
    cu.cuCtxPopCurrent()
    if (actual := int(check(found))) != ordinal:
        if is_default:
            return primary
        raise SpecError(f"stream is on GPU {actual}, and the operands on GPU {ordinal}. Move one.")
    key = context, int(check(cu.cuCtxGetId(context)))
    with _lock:
        if key not in _others:
            _others[key] = _OtherContext(ordinal, context)
        return _others[key]


def current_device() -> Device:
    """The GPU of this thread's current context, or else the first."""
    driver_version()
    has_context = int(check(cu.cuCtxGetCurrent()))
    return get_device(int(check(cu.cuCtxGetDevice())) if has_context else 0)


# These return (status, context). Warm paths call them with no wrapper between. A stream whose
# capture has failed gives None, and the cold path then reports why.
stream_context: Callable[[int], tuple[Any, Any]] = cu.cuStreamGetCtx
current_context: Callable[[], tuple[Any, Any]] = cu.cuCtxGetCurrent
