import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import BF16
from nvrtc_kernels.jit import cache, render, toolchain
from nvrtc_kernels.ops.copy.lowering import copy_variant
from tests.support.processes import run_script

pytestmark = pytest.mark.usefixtures("empty_cache")


def unit(target="sm_90a"):
    """A real kernel that compiles in a moment."""
    return render.render(copy_variant(BF16, BF16), target)


def get(wanted=None):
    """The kernel, and whether it had to be compiled."""
    before = nk.stats().compiles
    return cache.get_kernel(wanted or unit()), nk.stats().compiles > before


def test_a_second_request_is_a_hit_with_readable_files():
    (first, compiled), hits = get(), nk.stats().hits
    assert compiled
    assert get() == (first, False)
    assert nk.stats().hits == hits + 1
    assert (first.path / "kernel.cu").read_text() == first.source
    assert (first.path / "kernel.ptx").read_text() == first.ptx
    assert json.loads((first.path / "entry.json").read_text())["format"] == 1
    assert len(list(first.path.iterdir())) == 4


def test_a_cache_works_from_another_folder(empty_cache, tmp_path, monkeypatch):
    kernel, _ = get()
    monkeypatch.setenv("NVRTC_KERNELS_CACHE", str(empty_cache.rename(tmp_path / "größe 1")))
    assert get() == (kernel, False)


def test_the_toolchain_is_in_the_key_but_not_the_id(monkeypatch):
    first, _ = get()
    versions = {**toolchain.versions(), "nvidia-cutlass": "9.9"}
    monkeypatch.setattr(toolchain, "versions", lambda: versions)
    second, compiled = get()
    assert compiled
    assert second.id == first.id
    assert second.path != first.path


def test_the_id_follows_the_target_and_the_options():
    assert len({unit().id, unit("sm_80").id, replace(unit(), options=("-G",)).id}) == 3


def flip_a_byte(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("name", ["kernel.cubin", "kernel.ptx", "kernel.cu", "entry.json"])
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[: len(x) // 2], flip_a_byte])
def test_a_damaged_file_is_rebuilt(name, damage):
    good, _ = get()
    (good.path / name).write_bytes(damage((good.path / name).read_bytes()))
    rebuilt, compiled = get()
    assert compiled
    assert rebuilt.cubin == good.cubin
    assert get() == (rebuilt, False)


def test_an_edited_header_of_the_same_size_and_time_is_a_miss(tmp_path, monkeypatch):
    first, _ = get()
    monkeypatch.setattr(render, "HEADERS", shutil.copytree(render.HEADERS, tmp_path / "headers"))
    assert get() == (first, False)
    header = render.HEADERS / "nk/primitives/base.cuh"
    before = header.stat()
    header.write_text(header.read_text().replace("// Types", "// Kinds"))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert header.stat().st_size == before.st_size
    assert get()[1]


def fail_with(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def assert_compiles_in_memory_with_one_warning():
    with pytest.warns(RuntimeWarning, match="NVRTC_KERNELS_CACHE") as caught:
        kernels = [get(replace(unit(), source=f"{unit().source}// {n}\n")) for n in (1, 2, 1)]
    assert len(caught) == 1
    assert [compiled for _, compiled in kernels] == [True, True, False]
    assert all(kernel.cubin and kernel.path is None for kernel, _ in kernels)


def test_a_read_only_cache_serves_hits_and_compiles_misses_in_memory(monkeypatch):
    kernel, _ = get()
    # Permissions would not stop root.
    for owner, name in ((Path, "mkdir"), (Path, "write_bytes"), (os, "open"), (os, "utime")):
        monkeypatch.setattr(owner, name, fail_with(errno.EROFS))
    assert get() == (kernel, False)
    assert_compiles_in_memory_with_one_warning()
    monkeypatch.undo()


def test_a_full_disk_leaves_nothing_behind(empty_cache, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", fail_with(errno.ENOSPC))
    assert_compiles_in_memory_with_one_warning()
    assert list((empty_cache / "v1").iterdir()) == []


def test_no_home_folder(monkeypatch):
    def unknown_user(uid):
        raise KeyError(uid)

    for name in ("NVRTC_KERNELS_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown_user)
    assert_compiles_in_memory_with_one_warning()


def test_a_folder_without_locks_whose_renames_are_not_yet_visible(monkeypatch):
    monkeypatch.setattr("fcntl.flock", fail_with(errno.ENOLCK))
    monkeypatch.setattr(Path, "replace", lambda draft, name: None)
    kernel, compiled = get()
    assert compiled
    assert kernel.cubin.startswith(b"\x7fELF")


def test_with_compiling_off_a_miss_prints_its_manifest_entry(monkeypatch):
    kernel, _ = get()
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")
    assert get() == (kernel, False)
    with pytest.raises(nk.CacheMissError, match=r'\[\[gemm\]\]\nm = "1\.\.8"\nn = 64\n'):
        nk.build(nk.GemmSpec(range(1, 9), 64, 64), "sm_90a")


def test_a_rejected_source_gives_its_log_and_line_and_is_not_cached(empty_cache):
    with pytest.raises(nk.CompileError, match="nonsense") as caught:
        get(replace(unit(), source="// fine\nint x = nonsense;\n"))
    assert caught.value.source_line == "int x = nonsense;"
    assert "undefined" in caught.value.log
    assert list((empty_cache / "v1").iterdir()) == []


def test_cuda_home_has_no_effect(tmp_path):
    for name in ("include/cuda/std/cstdint", "include/cuda_runtime_api.h", "lib64/libnvrtc.so.12"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("#error from another CUDA\n")
    script = """
        import nvrtc_kernels as nk
        kernel = nk.build(nk.GemmSpec(), "sm_90a", nk.GemmConfig(tile=(64, 64, 64)))[0]
        print(kernel.path.name, nk.stats().compiles)
    """
    name, compiles = run_script(script, CUDA_HOME=str(tmp_path), CUDA_PATH=str(tmp_path)).split()
    assert compiles == "3"
    assert run_script(script).split() == [name, "0"]


def test_building_does_not_start_the_driver():
    if toolchain.nvrtc_version() < (12, 9):
        pytest.skip("NVRTC 12.8 has no -no-cache")
    script = """
        import ctypes, nvrtc_kernels as nk
        nk.build(nk.GemmSpec(), "sm_90a", nk.GemmConfig(tile=(64, 64, 64)))
        NOT_INITIALIZED = 3
        loaded = "libcuda.so" in open("/proc/self/maps").read()
        count = ctypes.byref(ctypes.c_int())
        print(loaded and ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) != NOT_INITIALIZED)
    """
    assert run_script(script) == "False"
