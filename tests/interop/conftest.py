"""These run on our kernels if PyTorch has a GPU, and otherwise on mocks of them."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def device(pytestconfig, monkeypatch):
    import torch

    from tests.support import torch_mocks

    if not torch.cuda.is_available():
        assert not pytestconfig.getoption("--require-gpu")
        torch_mocks.install(monkeypatch.setattr)
    torch.manual_seed(0)
    torch.compiler.reset()
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def on_gpu(device):
    if device != "cuda":
        pytest.skip("PyTorch has no GPU")


@pytest.fixture
def normal(device):
    import torch

    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, device=device).to(dtype)


@pytest.fixture
def integers(device):
    """Makes tensors of small integers, on which GEMM is exact."""
    import torch

    return lambda *shape, dtype=torch.float16: torch.randint(-2, 3, shape, device=device).to(dtype)
