import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.runtime import driver, functions


def test_a_driver_of_an_older_major_version_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr(driver, "driver_version", lambda: (12, 4))
    kernel = nk.Kernel("k", "id", "sm_90a", (13, 0), source="", ptx="", cubin=b"", log="")
    driver.require_driver_for("NVRTC", (12, 9))
    with pytest.raises(nk.DeviceError, match=r"is 13\.0, .* only CUDA 12\.4\. Install"):
        functions.LoadedKernel(kernel, target=None)
