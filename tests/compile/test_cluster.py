import json
import os
import signal
import socket
import time

import pytest
from distributed import Client, LocalCluster

import nvrtc_kernels as nk
from nvrtc_kernels.deploy import cluster
from nvrtc_kernels.jit.upkeep import list_entries
from tests.support.processes import NO_GPU, finish, run_command, start

MANIFEST = """
target = "sm_90a"
[[gemm]]
dtype = ["bf16", "fp16"]
layout_b = ["row", "col"]
config = { tile = [64, 64, 64] }
"""


@pytest.fixture
def manifest(tmp_path, empty_cache):
    (tmp_path / "kernels.toml").write_text(MANIFEST)
    return tmp_path / "kernels.toml"


@pytest.fixture
def client(tmp_path):
    """Its workers see no GPU, and have a cache of their own, which they must not need."""
    environment = {"NVRTC_KERNELS_CACHE": str(tmp_path / "theirs"), **NO_GPU}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, env=environment, **options) as local, Client(local) as client:
        yield client
    assert not (tmp_path / "theirs").exists()


def precompile_on(client, manifest):
    address = client.scheduler.address
    return start("-m", "nvrtc_kernels", "precompile", manifest, "--scheduler", address, "--json")


def busy_workers(client):
    return [worker for worker, tasks in client.processing().items() if tasks]


def test_a_worker_is_killed_midway(client, manifest, empty_cache, monkeypatch):
    pids, process = client.run(os.getpid), precompile_on(client, manifest)
    while not list_entries(empty_cache) and process.poll() is None:
        time.sleep(0.02)
    os.kill(pids[busy_workers(client)[0]], signal.SIGKILL)
    result = finish(process)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["compiled"] == len(report["kernels"]) == len(list_entries(empty_cache))
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")
    assert len(nk.precompile(manifest)) == report["compiled"]


def test_a_worker_with_another_toolchain_is_refused(client, manifest, empty_cache):
    def upgrade():
        from nvrtc_kernels.jit import toolchain

        toolchain.nvrtc_version = lambda: (99, 0)

    odd, _ = client.nthreads()
    client.run(upgrade, workers=[odd])
    result = finish(precompile_on(client, manifest))
    assert (result.returncode, f"{odd} has nvrtc 99.0" in result.stderr) == (2, True), result.stderr
    with pytest.raises(nk.CompileError, match=r"A worker has nvrtc 99\.0"):
        nk.precompile(manifest, executor=client.get_executor(workers=[odd]))
    assert not list_entries(empty_cache)


def test_ctrl_c_ends_a_build_whose_workers_are_stuck(client, manifest):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    pids, process = client.run(os.getpid), precompile_on(client, manifest)
    while not busy_workers(client) and process.poll() is None:
        time.sleep(0.02)
    for pid in pids.values():
        os.kill(pid, signal.SIGSTOP)
    process.send_signal(signal.SIGINT)
    try:
        assert process.wait(30) == 130
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGCONT)
        finish(process)


def test_a_scheduler_that_is_absent_or_has_no_workers(manifest, monkeypatch):
    monkeypatch.setattr(cluster, "WAIT_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(nk.Error, match="No Dask scheduler answers"):
            cluster.dask_executor("tcp://{}:{}".format(*closed.getsockname())).__enter__()
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty,
        pytest.raises(nk.Error, match="has no workers"),
    ):
        cluster.dask_executor(empty.scheduler_address).__enter__()
    for address in ("nonsense://", "", "127.0.0.1"):
        assert run_command("precompile", manifest, f"--scheduler={address}").returncode == 2
