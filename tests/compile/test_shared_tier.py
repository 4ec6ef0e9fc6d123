"""Each `machine()` has an empty cache of its own, and has not yet spoken to the tier."""

import socket
import sys
import time
import uuid
from itertools import count

import fsspec
import pytest
import s3fs
from moto.server import ThreadedMotoServer

import nvrtc_kernels as nk
from nvrtc_kernels.jit import shared_tier, toolchain
from tests.support.processes import finish, start
from tests.support.tiny_kernels import COMPILED, counting, tiny

FETCHED = {"hits": 1, "shared_hits": 1}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    numbers = count()

    def boot():
        monkeypatch.setenv("NVRTC_KERNELS_CACHE", str(tmp_path / f"cache {next(numbers)}"))
        monkeypatch.setattr(shared_tier, "_tiers", {})

    boot()
    return boot


@pytest.fixture
def s3_at(monkeypatch):
    def point(port):
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            monkeypatch.setenv(f"AWS_{name}", "testing")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", url := f"s3://{uuid.uuid4().hex}/kernels")
        s3fs.S3FileSystem.clear_instance_cache()
        return url

    return point


@pytest.fixture(scope="module")
def s3_port():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture(params=["folder", "s3"])
def tier(request, machine, tmp_path, monkeypatch):
    """Its file system and its root."""
    if request.param == "folder":
        monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", url := str(tmp_path / "größe [1]"))
        return fsspec.url_to_fs(url)
    url = request.getfixturevalue("s3_at")(request.getfixturevalue("s3_port"))
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    files.mkdir(root.partition("/")[0])
    return files, root


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fleet_compiles_each_kernel_once(tier, machine, monkeypatch):
    kernel, counts = counting(tiny)
    assert counts == COMPILED
    machine()
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")
    assert counting(tiny) == (kernel, FETCHED)
    assert counting(tiny) == (kernel, {"hits": 1})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_miss_is_not_remembered_for_other_kernels(tier, machine, tmp_path):
    tiny(1)
    script = "from tests.support.tiny_kernels import tiny; tiny(2)"
    assert finish(start("-c", script, NVRTC_KERNELS_CACHE=str(tmp_path / "other"))).returncode == 0
    assert counting(lambda: tiny(2))[1] == FETCHED


def test_another_toolchain_has_entries_of_its_own(tier, machine, monkeypatch):
    tiny()
    machine()
    versions = {**toolchain.versions(), "nvidia-cutlass": "9.9"}
    monkeypatch.setattr(toolchain, "versions", lambda: versions)
    assert counting(tiny)[1] == COMPILED


def test_precompile_fills_it_from_a_warm_cache(tier, machine, monkeypatch):
    with monkeypatch.context() as alone:
        alone.delenv("NVRTC_KERNELS_SHARED_CACHE")
        kernels = nk.precompile(nk.DequantizeSpec(), "sm_90a")
    nk.precompile(nk.DequantizeSpec(), "sm_90a")
    machine()
    counts = counting(lambda: nk.precompile(nk.DequantizeSpec(), "sm_90a"))[1]
    assert counts == dict.fromkeys(FETCHED, len(kernels))


def compile_with_one_warning(message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        counts = [counting(lambda n=n: tiny(n))[1] for n in range(3)]
    assert counts == [COMPILED] * 3
    (warning,) = (each for each in caught if each.category is RuntimeWarning)
    return str(warning.message)


def test_damage_costs_one_warning_and_is_mended(tier, machine):
    files, root = tier
    for number in range(3):
        tiny(number)
    paths = files.ls(root, detail=False)
    contents = (
        b"",
        files.cat_file(paths[1])[:-99],
        files.cat_file(paths[0]),
    )  # the last is another's
    for path, content in zip(paths, contents, strict=True):
        files.pipe_file(path, content)
    machine()
    compile_with_one_warning("damaged")
    machine()
    assert [counting(lambda n=n: tiny(n))[1] for n in range(3)] == [FETCHED] * 3


def test_a_tier_that_cannot_be_written_is_still_read(tier, machine, monkeypatch):
    def refuse(*arguments):
        raise PermissionError("Access Denied")

    tiny(9)
    machine()
    monkeypatch.setattr(shared_tier, "_upload", refuse)
    compile_with_one_warning("cannot be written")
    assert counting(lambda: tiny(9))[1] == FETCHED


@pytest.mark.parametrize("state", ["down", "silent"])
def test_a_server_that_does_not_answer_costs_a_bounded_wait(machine, s3_at, state):
    script = """
import time
from nvrtc_kernels.jit import shared_tier
from tests.support.tiny_kernels import tiny
shared_tier.PATIENCE_SECONDS = 1
started = time.monotonic()
[tiny(number) for number in range(3)]
print(time.monotonic() - started)
"""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if state == "silent":
            server.listen()
        s3_at(server.getsockname()[1])
        started = time.monotonic()
        result = finish(start("-W", "always::RuntimeWarning", "-c", script))
    assert (result.returncode, result.stderr.count("RuntimeWarning")) == (0, 1), result.stderr
    assert float(result.stdout) < 2 * (shared_tier.REQUEST_SECONDS + 1)
    assert time.monotonic() - started < 30  # the exit does not wait for it either


def test_a_slow_tier_runs_out_of_patience(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", str(tmp_path / "tier"))
    monkeypatch.setattr(shared_tier, "REQUEST_SECONDS", 0.1)
    monkeypatch.setattr(shared_tier, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr(shared_tier, "_download", lambda *arguments: time.sleep(0.5))
    compile_with_one_warning("no answer")


@pytest.mark.parametrize(
    "url",
    [
        "nowhere://me:hunter2@localhost/a?token=hunter2",
        "nowhere://localhost/a?token=hun@ter2",
        "ftp://me:hun/ter2@localhost:1/x",
        "ftp://me:hun ter2@localhost:1/x",
        "ftp://me:hun?ter2@localhost:1/x",
    ],
)
def test_a_bad_url_is_reported_without_its_secrets(machine, monkeypatch, url):
    monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", url)
    message = compile_with_one_warning("NVRTC_KERNELS_SHARED_CACHE")
    assert "hun" not in message
    assert "ter2" not in message


def test_kernels_go_through_a_caching_layer_to_what_is_behind_it(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", f"filecache::memory:/{tmp_path}/tier")
    tiny()
    assert len(fsspec.filesystem("memory").ls(f"{tmp_path}/tier")) == 1
    assert not (tmp_path / "tier").exists()


def test_without_fsspec_the_warning_names_the_extra(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", str(tmp_path / "tier"))
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    compile_with_one_warning("shared or s3 extra")


def test_a_new_shared_folder_is_private(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_SHARED_CACHE", f"file://{tmp_path}/tier")
    tiny()
    assert (tmp_path / "tier").stat().st_mode & 0o077 == 0
