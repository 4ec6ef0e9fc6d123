import json
import signal
import time

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.jit.upkeep import list_entries
from tests.support.cards import PORTABLE_TARGETS
from tests.support.processes import NO_GPU, ROOT, finish, run_command, start

MANIFEST = """
target = ["sm_90a"]
[[gemm]]
m = "1..64"
n = [64, 128]
config = { tile = [64, 64, 64], split_k = 1 }
[[attention]]
head_dim = 256
out_dtype = "fp32"
config = { tile = [64, 32] }
"""


@pytest.fixture
def manifest(tmp_path, empty_cache):
    path = tmp_path / "kernels.toml"
    path.write_text(MANIFEST)
    return path


def report(*arguments, status=0):
    result = run_command("precompile", *arguments, "--json", **NO_GPU)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def test_a_dry_run_builds_nothing_and_a_second_run_nothing_more(manifest, monkeypatch):
    counts = [report(manifest, *flags) for flags in (["--dry-run"], ["--jobs=2"], [])]
    assert [(each["cached"], each["compiled"]) for each in counts] == [(0, 0), (0, 7), (7, 0)]
    assert counts[0]["specs"] == 3
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")
    assert {k.name for k in nk.precompile(manifest)} == {k["name"] for k in counts[0]["kernels"]}


def test_a_failing_spec_does_not_stop_the_rest(manifest):
    bad = "[[attention]]\nhead_dim = 513\n[[gemm]]\nm = 1\nconfig = { tile = [1, 2, 3] }\n"
    manifest.write_text(MANIFEST + bad)
    result = report(manifest, status=1)
    assert result["compiled"] == 7
    assert "is 513, which fits no GPU" in result["failures"][0]["error"]
    assert "[[gemm]] m = 1," in result["failures"][1]["spec"]


OTHER_TARGETS = [pytest.param(x.name, marks=pytest.mark.slow) for x in PORTABLE_TARGETS[:-2]]


@pytest.mark.parametrize("target", [*OTHER_TARGETS, *(x.name for x in PORTABLE_TARGETS[-2:])])
def test_the_target_flag_takes_the_manifests_place(manifest, target):
    result = report(manifest, f"--target={target}")
    assert {kernel["target"] for kernel in result["kernels"]} == {target}
    assert result["compiled"] == len(result["kernels"]) > 0


def test_a_cache_that_cannot_be_written_is_a_failure(manifest, empty_cache):
    empty_cache.write_text("a file, not a folder")
    manifest.write_text("[[gemm]]\nconfig = { tile = [64, 64, 64] }")
    assert "could not be stored" in report(manifest, status=1)["failures"][0]["error"]


def test_ctrl_c_keeps_what_is_finished(empty_cache):
    # In a background job SIGINT is ignored, and the command would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("-m", "nvrtc_kernels", "precompile", ROOT / "examples/kernels.toml", "--jobs=2")
    while not list_entries(empty_cache) and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)
    assert "are kept" in result.stderr
    after = report(ROOT / "examples/kernels.toml", "--dry-run")
    assert 0 < after["cached"] < len(after["kernels"])
