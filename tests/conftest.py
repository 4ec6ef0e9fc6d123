import os

# The tests already run on every core. This must come before NumPy and PyTorch start their threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from pathlib import Path
from zlib import crc32

import pytest
from hypothesis import HealthCheck, settings

from nvrtc_kernels.core.settings import STAND_IN
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.render import render
from tests.support.processes import ROOT

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("NVRTC_KERNELS_")]:
    del os.environ[name]
os.environ["NVRTC_KERNELS_CACHE"] = str(ROOT / "cache")
# JAX would otherwise take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A CUDA graph or a JAX executable that Python collects during a capture would ruin that capture.
os.environ.setdefault("TORCH_CUDAGRAPH_GC", "1")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--stand-in", metavar="TARGET", help="run tests/gpu as an older GPU would")


def pytest_configure(config):
    os.environ[STAND_IN] = config.getoption("--stand-in") or ""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch) -> Path:
    monkeypatch.setenv("NVRTC_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["sample", pytest.param("all", marks=pytest.mark.slow)])
def sweep(request):
    """Builds a spec's kernels. The sample has one of its main kernels, picked by a hash."""

    def build(spec, target):
        variants = spec._variants(target, None)
        if request.param == "sample":
            main = [x for x in variants if x.template == variants[0].template]
            variants = [main[crc32(spec._summary().encode()) % len(main)]]
        return {x: get_kernel(render(x, target.name)) for x in variants}

    return build
