"""The GPU that a command runs on, or builds for."""

from collections.abc import Callable
from typing import Annotated

import typer

from nvrtc_kernels.core.errors import NoDeviceError
from nvrtc_kernels.jit.toolchain import nvrtc_version
from nvrtc_kernels.runtime.device import Device, current_device
from nvrtc_kernels.runtime.driver import require_driver_for

TargetOption = Annotated[
    str | None, typer.Option(help="The architecture to build for: else the GPU's, or sm_90a.")
]
CompileOnly = Annotated[bool, typer.Option("--compile-only", help="Build, and run nothing.")]


def usable_device() -> Device:
    """Raises NoDeviceError unless our kernels can run here."""
    device = current_device()
    device.require_ampere()
    require_driver_for("NVRTC", nvrtc_version())
    return device


def require_gpu_to_check(find: Callable[[], Device] = usable_device) -> None:
    try:
        find()
    except NoDeviceError as error:
        raise NoDeviceError(f"{error} --compile-only builds without a GPU.") from None
