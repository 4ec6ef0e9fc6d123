"""These run on our kernels if JAX has a GPU, and otherwise through the same handler on the CPU."""

import os
from importlib.util import find_spec

import pytest

from tests.support.beside_jax import make_captures_thread_local

collect_ignore_glob = [] if find_spec("jax") else ["test_*.py"]
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map


@pytest.fixture(autouse=True)
def on_gpu(pytestconfig, monkeypatch):
    import jax

    from tests.support import jax_mocks, plain_jax

    if jax.default_backend() == "gpu":
        make_captures_thread_local()
    else:
        assert not pytestconfig.getoption("--require-gpu")
        jax_mocks.install(monkeypatch.setattr)
    plain_jax.rng.seed(0)
    with jax.default_matmul_precision("highest"):
        yield jax.default_backend() == "gpu"
