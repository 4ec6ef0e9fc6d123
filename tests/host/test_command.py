"""The command's refusals, which need neither a GPU nor a compile."""

import json

import pytest

from nvrtc_kernels.jit.toolchain import RELEASE
from tests.support.processes import NO_GPU, run_command, run_script


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check gemm --dtype=bf17", "Did you mean 'bf16'"),
        ("check gemm --m=-4", "m is '-4'"),
        ("check gemm --tile=128x256x64 --stages=9", "shared memory"),
        ("check gemm --tile=big", "--tile is 'big'"),
        ("check gemm --layout-a=[red]\x1b[2J", r"'[red]\x1b[2J'"),
        ("check gemm --epilogue=acc+bias", "character 5: 'bias' is not known"),
        ("check gemm --epilogue=acc+s --input=s", "--input is 's'"),
        ("check grouped-gemm --epilogue=acc+s --input=s=bf16[g]", "declared as"),
        ("check --json gemm", "Put it after"),
        ("render gemm --target=sm_80 --family=hopper", "Hopper"),
        ("render gemm --target=sm_75", "Ampere"),
        ("bench gemm-lage", "Did you mean 'gemm-large'"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(arguments, words):
    result = run_command(*arguments.split(), **NO_GPU)
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.parametrize("arguments", ["check", "check gemm --m=64 --l=2", "bench gemm-large"])
def test_running_without_a_gpu_exits_3(arguments):
    result = run_command(*arguments.split(), **NO_GPU)
    assert result.returncode == 3
    assert "NVIDIA driver" in result.stderr


def test_doctor_reports_each_part():
    result = run_command("doctor", "--json", **NO_GPU)
    health = {name: finding["ok"] for name, finding in json.loads(result.stdout).items()}
    assert health == {"driver": False, "gpu": False, "nvrtc": True, "headers": True, "cache": True}
    assert result.returncode == 3


def test_doctor_explains_an_unusable_cache_and_prints_its_path_as_text(tmp_path):
    (tmp_path / "[bold]\x1b[2J").write_text("a file, not a folder")
    result = run_command("doctor", NVRTC_KERNELS_CACHE=str(tmp_path / "[bold]\x1b[2J"), **NO_GPU)
    assert result.returncode == 1
    assert r"[bold]\x1b[2J cannot be written" in result.stdout


def test_a_call_without_a_gpu_raises_and_imports_no_framework():
    script = """
        import sys, numpy as np, nvrtc_kernels as nk
        try:
            nk.gemm(np.ones((8, 8), "float16"), np.ones((8, 8), "float16"))
        except nk.DeviceError:
            print("refused", {"torch", "cupy", "jax", "ml_dtypes"} & set(sys.modules))
    """
    assert run_script(script, **NO_GPU) == "refused set()"


def test_the_version():
    result = run_command("--version")
    assert (result.returncode, result.stdout) == (0, f"nvrtc-kernels {RELEASE}\n")
