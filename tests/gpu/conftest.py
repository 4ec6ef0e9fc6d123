import pytest

from nvrtc_kernels.cli.gpu import usable_device
from nvrtc_kernels.core.errors import NoDeviceError
from tests.support.beside_jax import make_captures_thread_local
from tests.support.driver import OurGraph, OwnGraph


@pytest.fixture(scope="session", autouse=True)
def device(pytestconfig):
    try:
        return usable_device()
    except NoDeviceError as error:
        give_up = pytest.fail if pytestconfig.getoption("--require-gpu") else pytest.skip
        give_up(f"No usable GPU: {error}")


@pytest.fixture(autouse=True)
def hopper_if_marked(request, device):
    if request.node.get_closest_marker("hopper") and not device.target.is_hopper:
        pytest.skip(f"{device.target.name} is not Hopper")


@pytest.fixture(scope="session")
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


@pytest.fixture(scope="session")
def cupy(device):
    return pytest.importorskip("cupy")


@pytest.fixture(scope="session")
def jax(device):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX was built without CUDA")
    make_captures_thread_local()
    return jax


@pytest.fixture
def integers(torch):
    """Makes tensors of small integers, on which GEMM is exact."""
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-3, 4, shape, device="cuda", dtype=torch.float16)


@pytest.fixture(params=[OurGraph, OwnGraph])
def make_graph(request, torch, device):
    with device:
        yield request.param
