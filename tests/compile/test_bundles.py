import io
import json
import pickle
import shutil
import zipfile

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.jit import bundle as bundles
from nvrtc_kernels.jit import render, toolchain
from nvrtc_kernels.plans import tuning
from tests.support.processes import NO_GPU, run_command, run_script
from tests.support.tiny_kernels import counting, tiny

SPEC = nk.GemmSpec(range(1, 9), 64, 64)
TUNED, WINNER = nk.GemmSpec(4, 64, 64), nk.GemmConfig(tile=(64, 64, 128))
MANIFEST = 'target = "sm_90a"\n[[gemm]]\nm = "1..8"\nn = 64\nk = 64\n'


def winner(spec):
    return tuning.look_up(spec, *spec._typical_call(), "H100")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """From a cache that also holds a kernel and two records that the manifest does not need."""
    folder = tmp_path_factory.mktemp("builder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVRTC_KERNELS_CACHE", str(folder / "cache"))
        tiny()
        for spec in (TUNED, nk.GemmSpec(9, 64, 64), nk.GemmSpec(4, 64, 64, dtype="fp16")):
            tuning.store(spec, "H100", WINNER, 1e-6)
        (folder / "kernels.toml").write_text(MANIFEST)
        result = run_command("precompile", folder / "kernels.toml", "--bundle", folder / "a.bundle")
    assert "with 1 tuning records" in result.stdout, result.stderr
    return folder / "a.bundle"


@pytest.fixture
def bundle(original, tmp_path, empty_cache, monkeypatch):
    path = tmp_path / "größe 1.bundle"
    shutil.copy(original, path)
    monkeypatch.setenv("NVRTC_KERNELS_BUNDLE", str(path))
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")
    return path


def rewrite(path, changes, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, content in (members | changes).items():
            new.writestr(name, content)


def test_it_holds_just_what_the_manifest_needs_and_writes_nothing(bundle, empty_cache):
    kernels, counts = counting(lambda: nk.build(SPEC, "sm_90a") + nk.build(TUNED, "sm_90a", WINNER))
    assert counts == {"hits": len(kernels)}
    assert {kernel.id for kernel in kernels} == set(bundles.open_bundle(bundle).labels)
    assert all(x.cubin.startswith(b"\x7fELF") and x.registers and x.path == bundle for x in kernels)
    assert (winner(TUNED), winner(nk.GemmSpec(9, 64, 64))) == (WINNER, None)
    assert bundle.stat().st_size < 40_000 * len(kernels)
    assert not empty_cache.exists()
    with pytest.raises(nk.CacheMissError, match="bundle lacks it"):
        tiny()


def test_a_hit_does_not_even_load_nvrtc(bundle):
    script = f"""
        import nvrtc_kernels as nk
        from nvrtc_kernels import GemmSpec
        kernels = nk.build({SPEC!r}, "sm_90a")
        print(kernels[0].nvrtc_version, "libnvrtc.so" in open("/proc/self/maps").read())
    """
    assert run_script(script) == f"{toolchain.nvrtc_version()} False"


def test_the_caches_own_tuning_comes_first(bundle):
    tuning.store(TUNED, "H100", None, 1e-6)
    assert winner(TUNED) is None


def test_writing_it_again_gives_the_same_bytes(bundle, original):
    nk.precompile(bundle, bundle=bundle)
    assert bundle.read_bytes() == original.read_bytes()


def test_a_release_with_other_kernels_opens_it_and_rebuilds_it(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "HEADERS", shutil.copytree(render.HEADERS, tmp_path / "headers"))
    with (render.HEADERS / "nk/primitives/base.cuh").open("a") as header:
        header.write("// A later release.\n")
    assert winner(TUNED) == WINNER
    with pytest.raises(nk.CacheMissError, match=r"another version of it.*precompile can rebuild"):
        nk.build(SPEC, "sm_90a")
    with monkeypatch.context() as builder:
        builder.delenv("NVRTC_KERNELS_NO_COMPILE")
        builder.delenv("NVRTC_KERNELS_BUNDLE")
        nk.precompile(bundle, bundle=bundle)
    assert {x.path for x in nk.build(TUNED, "sm_90a", [None, winner(TUNED)])} == {bundle}
    assert winner(TUNED) == WINNER


def test_no_damage_goes_unnoticed(tmp_path, empty_cache):
    kernel = tiny()
    good = bundles.pack([kernel], MANIFEST, {"name": b"record"})
    cut = (good[:length] for length in range(0, len(good), 7))
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good)))
    refused = 0
    for content in (*cut, *flipped):
        try:
            opened = bundles.Bundle(content, tmp_path)
            seen = opened.kernel(kernel.id), opened.manifest(), opened.tuning
        except nk.BundleError:
            refused += 1
        else:  # such as a member's date
            assert seen == (kernel, MANIFEST.encode(), {"name": b"record"})
    assert refused > len(good) * 0.8


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def foreign_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("../escaped", "text")


FOREIGN = {
    "empty": lambda path: path.write_bytes(b""),
    "pickle": lambda path: path.write_bytes(pickle.dumps(Trap(path.with_name("escaped")))),
    "zip": foreign_zip,
    "index": lambda path: rewrite(path, {"nvrtc-kernels.json": '{"format": 1, "kernels": []}'}),
    "bomb": lambda path: rewrite(path, {"nvrtc-kernels.json": b" " * 2**27}),
    "bzip2": lambda path: rewrite(path, {}, zipfile.ZIP_BZIP2),
    "missing": lambda path: path.unlink(),
    "later": lambda path: rewrite(path, {"nvrtc-kernels.json": '{"format": 2}'}),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_gives_a_clear_error(bundle, tmp_path, kind):
    FOREIGN[kind](bundle)
    message = {"missing": "No such file", "later": "format 2.*Upgrade"}.get(kind, "not a bundle")
    with pytest.raises(nk.BundleError, match=f"NVRTC_KERNELS_BUNDLE: .*{message}"):
        nk.build(SPEC, "sm_90a")
    assert run_command("cache", "verify", bundle).returncode == 2
    assert set(tmp_path.iterdir()) <= {bundle}


def test_names_within_it_never_become_paths(bundle, tmp_path):
    with zipfile.ZipFile(bundle) as archive:
        index = json.loads(archive.read("nvrtc-kernels.json"))
    index["tuning"].append("../../../escaped")
    rewrite(bundle, {"nvrtc-kernels.json": json.dumps(index), "tuning/../../../escaped": "{}"})
    assert run_command("precompile", bundle, **NO_GPU).returncode == 0
    assert list(tmp_path.iterdir()) == [bundle]


def test_no_other_file_is_overwritten_and_a_failure_writes_none(bundle, original, tmp_path):
    manifest = tmp_path / "kernels.toml"
    manifest.write_text(text := MANIFEST + "[[attention]]\nhead_dim = 512\n")
    for path, status in ((manifest, 2), (tmp_path, 2), (tmp_path / "no" / "a", 2), (bundle, 1)):
        assert run_command("precompile", manifest, "--bundle", path).returncode == status
    assert (manifest.read_text(), bundle.read_bytes()) == (text, original.read_bytes())
