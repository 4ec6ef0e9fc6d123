from types import SimpleNamespace

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.cli import gpu
from nvrtc_kernels.runtime import driver, functions, timing


def test_a_driver_of_an_older_major_version_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr(driver, "driver_version", lambda: (12, 4))
    kernel = nk.Kernel("k", "id", "sm_90a", (13, 0), source="", ptx="", cubin=b"", log="")
    driver.require_driver_for("NVRTC", (12, 9))
    with pytest.raises(nk.DeviceError, match=r"is 13\.0, .* only CUDA 12\.4\. Install"):
        functions.LoadedKernel(kernel, target=None)


def test_newer_bindings_than_the_driver_are_no_obstacle(monkeypatch):
    device = SimpleNamespace(require_ampere=lambda: None)
    monkeypatch.setattr(driver, "driver_version", lambda: (12, 4))
    monkeypatch.setattr(driver.metadata, "version", lambda name: "13.0.1")
    monkeypatch.setattr(gpu, "nvrtc_version", lambda: (12, 9))
    monkeypatch.setattr(gpu, "current_device", lambda: device)
    assert gpu.usable_device() is device


def test_timing_calls_the_function_that_every_driver_has(monkeypatch):
    def elapsed(milliseconds, start, end):
        milliseconds._obj.value = end.value - start.value
        return 0

    monkeypatch.setattr(driver, "_library", lambda: SimpleNamespace(cuEventElapsedTime=elapsed))
    assert timing._seconds_between(100, 350) == 0.25
