"""What users stored in the first formats must open, whole, in every release."""

import shutil

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.deploy.manifest import read_manifest
from nvrtc_kernels.jit import cache, toolchain
from nvrtc_kernels.jit.bundle import open_bundle
from nvrtc_kernels.jit.render import unit_of
from nvrtc_kernels.plans import tuning
from tests.support.processes import ROOT, run_command

FIRST = ROOT / "tests" / "fixtures" / "v1"
WINNER = nk.GemmConfig(tile=(64, 16, 64), stages=3)


def winner(spec):
    return tuning.look_up(spec, *spec._typical_call(), "NVIDIA H100 80GB HBM3")


@pytest.fixture
def old_cache(empty_cache):
    return shutil.copytree(FIRST / "cache", empty_cache)


def test_a_cache_entry(old_cache, monkeypatch):
    unit = unit_of("fill", "", "sm_90a")
    vars(unit)["id"] = "ba978a5963cf794cd31f103ec677ca76"
    (folder,) = (old_cache / "v1").iterdir()
    versions = cache.read_entry(folder).toolchain
    monkeypatch.setattr(toolchain, "versions", lambda: versions)
    kernel = cache.get_kernel(unit)
    assert (kernel.path, kernel.name, kernel.nvrtc_version) == (folder, "fill", (12, 9))
    assert kernel.cubin == (folder / "kernel.cubin").read_bytes()
    assert run_command("cache", "verify").stdout.startswith("0 of 2 ")


def test_a_tuning_record(old_cache):
    assert [winner(nk.GemmSpec(m, 64, 64)) for m in (8, 9)] == [WINNER, None]


def test_a_manifest():
    fused = {"epilogue": "gelu(acc + bias)", "inputs": {"bias": "fp16[n]"}}
    fused |= {"batch": None, "dtype": "fp16", "layout_b": "row"}
    masked = {"mask": "doc[b, i] == doc[b, j]", "inputs": {"doc": "int32[:,:]"}}
    config = nk.GemmConfig(tile=(128, 128, 64), stages=4)
    manifest = read_manifest(FIRST / "kernels.toml")
    assert manifest.targets == ["sm_90a"]
    assert manifest.entries == [
        *((nk.GemmSpec(range(1, 4097), n, 4096, **fused), config) for n in (4096, 6144)),
        (nk.GemmSpec(dtype="e4m3", scale_a="1x128", scale_b="128x128"), None),
        (nk.GroupedGemmSpec(groups=8, epilogue="silu(acc0) * acc1"), None),
        (
            nk.AttentionSpec(128, causal=True, window=True, page_size=16, **masked),
            nk.AttentionConfig(split_kv=4),
        ),
        (nk.MergeAttentionSpec(), None),
        (nk.QuantizeSpec(block="1x32"), None),
        (nk.DequantizeSpec(), None),
    ]
    assert run_command("precompile", FIRST / "kernels.toml", "--dry-run").returncode == 0


def test_a_bundle(tmp_path, monkeypatch):
    spec, old = nk.GemmSpec(4, 4096, 4096), open_bundle(FIRST / "kernels.bundle")
    assert {old.kernel(each).cubin[:4] for each in old.labels} == {b"\x7fELF"}
    nk.precompile(old.path, bundle=tmp_path / "new.bundle")
    for path in (old.path, tmp_path / "new.bundle"):
        monkeypatch.setenv("NVRTC_KERNELS_BUNDLE", str(path))
        assert winner(spec) == WINNER
    assert {kernel.path for kernel in nk.build(spec, "sm_90a", [None, WINNER])} == {path}


def test_a_manifest_and_a_bundle_of_the_operators_of_0_2_0():
    mxfp4, several = {"weights": "mxfp4"}, "gelu(acc + b), sum_n(acc * acc)"
    on_load = {"tile": (128, 16, 128), "dequantize": "on_load"}
    both = {f"{name}_{side}": x for name, x in on_load.items() for side in ("in", "out")}
    entries = [
        (
            nk.GemmSpec(range(1, 17), 4096, 4096, weights="gptq"),
            nk.GemmConfig(**on_load, cluster=(1, 1, 2)),
        ),
        (
            nk.GemmSpec(epilogue=several, inputs={"b": "bf16[n]"}),
            nk.GemmConfig(tile=(128, 128, 64), pingpong=True),
        ),
        (
            nk.AttentionSpec(576, head_dim_v=512, latent=True, page_size=64, batch_invariant=True),
            None,
        ),
        (nk.AttentionBackwardSpec(64, causal=True, dropout=True), None),
        (nk.MergeAttentionBackwardSpec(), None),
        (nk.MoeSpec(w_in=mxfp4, w_out=mxfp4), nk.MoeConfig(**both)),
        (nk.MoeBackwardSpec(wrt="weights"), None),
        (nk.PackWeightsSpec(weights="awq"), None),
        (nk.UnpackWeightsSpec(weights="awq"), None),
        (nk.QuantizeWeightsSpec(weights="nvfp4"), None),
        (nk.DequantizeWeightsSpec(weights="int8"), None),
    ]
    folder = FIRST.with_name("v1-0.2.0")
    bundle = open_bundle(folder / "kernels.bundle")
    assert [bundle.kernel(each).cubin[:4] for each in bundle.labels] == [b"\x7fELF"] * 36
    for path in (folder / "kernels.toml", bundle.path):
        assert set(read_manifest(path).entries) == set(entries)
        assert run_command("precompile", path, "--dry-run").returncode == 0
