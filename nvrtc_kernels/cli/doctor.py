"""`doctor`: what is installed, and what to do about each problem."""

import os
from collections.abc import Callable

import typer

from nvrtc_kernels.cli.gpu import usable_device
from nvrtc_kernels.cli.output import Exit, JsonFlag, print_json, say
from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import Error, NoDeviceError
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.bundle import given_bundle
from nvrtc_kernels.jit.upkeep import list_entries
from nvrtc_kernels.runtime.driver import bindings_version, driver_version


def doctor(as_json: JsonFlag = False) -> None:
    """Show the driver, GPU, NVRTC, headers and cache, and what to do about each problem."""
    probes: dict[str, Callable[[], str]] = {
        "Driver": _driver,
        "GPU": _gpu,
        "NVRTC": lambda: "{}.{}".format(*toolchain.nvrtc_version()),
        "Headers": _headers,
        "Cache": _cache,
    }
    if settings.bundle_file():
        probes["Bundle"] = _bundle
    findings, faults = {}, set()
    for name, probe in probes.items():
        try:
            healthy, detail = True, probe()
        except Error as error:
            healthy, detail = False, str(error)
            faults.add(Exit.NO_GPU if isinstance(error, NoDeviceError) else Exit.FAILED)
        findings[name.lower()] = {"ok": healthy, "detail": detail}
        if not as_json:
            say(detail if healthy else f"Failed: {detail}", label=name)
    if as_json:
        print_json(findings)
    raise typer.Exit(min(faults, default=Exit.PASSED))


def _driver() -> str:
    return "CUDA {}.{}, through cuda-bindings {}.{}".format(*driver_version(), *bindings_version())


def _gpu() -> str:
    device = usable_device()
    return f"{device.name} ({device.target.name}, {device.target.sm_count} SMs)"


def _headers() -> str:
    packages = toolchain.header_packages().items()
    return ", ".join(f"{name} {package.version}" for name, package in packages)


def _bundle() -> str:
    bundle = given_bundle()
    assert bundle
    targets = ", ".join(sorted({target for _, target, _ in bundle.labels.values()}))
    return (
        f"{bundle.path}, from release {bundle.release}: {len(bundle.labels)} kernels for {targets}"
    )


def _cache() -> str:
    folder, remedy = settings.cache_folder(), f"Set {settings.CACHE} to a writable folder."
    if folder is None:
        raise Error(f"There is no home folder to keep kernels in. {remedy}")
    settings.cache_limit()  # for its refusal
    try:
        summary = f"{folder}, with {len(list_entries(folder))} kernels"
    except OSError as error:
        raise Error(f"{folder} cannot be read: {error.strerror}. {remedy}") from None
    if settings.compiling_is_off():
        return f"{summary}; compiling is off"
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Error(f"{folder} cannot be written, so new kernels are not kept. {remedy}")
    return summary
