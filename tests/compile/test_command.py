import json
import shlex
from pathlib import Path

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER, target_of_gpu
from nvrtc_kernels.testbed.check import check_command
from tests.support.cards import likeliest
from tests.support.processes import NO_GPU, run_command, run_script


def test_demo_without_a_gpu_builds_caches_and_says_so(empty_cache):
    first = run_command("demo", **NO_GPU)
    assert first.returncode == 0
    assert "compiled by NVRTC" in first.stdout
    assert "Nothing was launched" in first.stdout
    assert len(first.stdout.splitlines()) < 12
    assert "struct Traits" in run_command("demo", "--source", **NO_GPU).stdout
    second = json.loads(run_command("demo", "--json", **NO_GPU).stdout)
    assert (second["from_cache"], second["launched"]) == (True, False)
    assert Path(second["path"]).is_relative_to(empty_cache)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (
            nk.GemmSpec(range(1, 9), 64, 72, batch=2, dtype="fp16", layout_a="col", layout_d="col"),
            {"beta": 2.0, "layout_c": "row"},
        ),
        (nk.GroupedGemmSpec(epilogue="acc * s + t[g]", inputs={"s": float, "t": "fp32[:]"}), {}),
    ],
)
def test_the_command_in_a_report_asks_for_the_same_problem(spec, options):
    config = nk.GemmConfig(family="hopper", tile=(64, 128, 64), stages=3, cluster=(1, 2))
    command = check_command(spec, config, seed=7, alpha=-0.5, **options)
    result = run_command(*shlex.split(command)[1:], "--compile-only", "--json", **NO_GPU)
    (problem,) = json.loads(result.stdout)["problems"]
    assert result.returncode == 0
    assert problem["command"] == command
    assert problem["kernels"] == [kernel.name for kernel in nk.build(spec, "sm_90a", config)]


@pytest.mark.parametrize(("turned", "flag"), [(True, "--turned"), (False, "--no-turned")])
def test_the_command_in_a_report_keeps_the_way_round(turned, flag):
    command = check_command(nk.GemmSpec(64, 64, 64), nk.GemmConfig(turned=turned))
    result = run_command(*shlex.split(command)[1:], "--compile-only", "--json", **NO_GPU)
    assert flag in json.loads(result.stdout)["problems"][0]["command"].split()


def test_render_prints_the_source_or_the_ptx():
    kernel = likeliest(nk.GemmSpec(4096, 4096, 4096), HOPPER)
    arguments = ("render", "gemm", "--m=4096", "--n=4096", "--k=4096")
    assert run_command(*arguments, **NO_GPU).stdout == kernel.source
    assert run_command(*arguments, "--ptx", **NO_GPU).stdout.strip() == kernel.ptx.strip()


def test_an_nvrtc_that_cannot_load_is_named(tmp_path):
    broken = tmp_path / "nvidia" / "cu13" / "lib" / "libnvrtc.so.13"
    broken.parent.mkdir(parents=True)
    broken.write_text("not a library")
    script = f"""
        import site
        site.getsitepackages = lambda: [{str(tmp_path)!r}]
        import nvrtc_kernels as nk
        try:
            nk.build(nk.GemmSpec(), "sm_90a")
        except nk.CompileError as error:
            print(error)
    """
    assert str(broken) in run_script(script)


@pytest.mark.parametrize("target", ["sm_87", "sm_110"])
def test_a_bundle_for_a_jetson(tmp_path, target):
    spec = nk.GemmSpec(1, 64, 64)
    kernels = nk.precompile([spec], target, bundle=tmp_path / "jetson.bundle")
    assert {each.target for each in kernels} == {target_of_gpu(int(target[3:]), 0, 16).name}
