import json
import shutil

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.jit.upkeep import list_entries
from nvrtc_kernels.plans.dispatch import forget_all_forms
from tests.support.processes import run_command, run_script

SPEC = nk.GemmSpec(1024, 1024, 1024, dtype="fp16")
# Every GPU has these, and neither is a default.
FAST = nk.GemmConfig(family="portable", tile=(64, 64, 64), stages=5)
SLOW = nk.GemmConfig(family="portable", tile=(16, 128, 64), stages=2)
FAST_NAME = "nk_gemm_sm80_fp16_fp16_rc_64x64x64_1x1_s5"

# Prints whether the result is right, and the GEMM kernels that were loaded.
CALL = """
    import numpy as np, nvrtc_kernels as nk
    from nvrtc_kernels.runtime.device import current_device
    x = np.ones((1024, 1024), "float16")
    print((nk.gemm(x, x.T) == 1024).all(), *(v.name for v in current_device().functions))
"""


@pytest.fixture(autouse=True)
def untuned(empty_cache):
    yield
    forget_all_forms()


def test_the_winner_serves_later_calls_here_and_in_other_processes(torch, empty_cache):
    x = torch.ones(1024, 1024, dtype=torch.float16, device="cuda")
    plan = nk.Plan(nk.GemmSpec(dtype="fp16"))
    plan(x, x.T)
    tuning = nk.autotune(SPEC, [SLOW, FAST])
    assert [trial.config for trial in tuning.trials] == [FAST, SLOW]
    assert tuning.config == FAST
    assert plan.bind(x, x.T)._executable.packing.variants[0].traits.config == FAST
    assert run_script(CALL) == f"True {FAST_NAME}"

    # With compiling off, a winner that is not built gives way to a default that is.
    nk.build(SPEC, jobs=None)
    shutil.rmtree(next(x.folder for x in list_entries(empty_cache) if FAST_NAME in x.name))
    right, name = run_script(CALL, NVRTC_KERNELS_NO_COMPILE="1").split()
    assert (right, name == FAST_NAME) == ("True", False)


def test_a_wrong_candidate_is_reported_and_never_chosen(monkeypatch):
    lower = nk.GemmSpec._lower

    def skip_the_work(spec, tensors, options, target, config):
        return Program() if config == FAST else lower(spec, tensors, options, target, config)

    monkeypatch.setattr(nk.GemmSpec, "_lower", skip_the_work)
    tuning = nk.autotune(SPEC, [FAST, SLOW, nk.GemmConfig(tile=(1, 2, 3))])
    assert tuning.config == SLOW
    assert "elements are wrong" in tuning.trials[1].fault
    assert "tile is (1, 2, 3), which has no" in tuning.trials[2].fault
    with pytest.raises(nk.Error, match="No config passed"):
        nk.autotune(SPEC, [FAST])


def test_over_a_range_the_defaults_compete_too():
    spec = nk.GemmSpec(range(1, 1025), 1024, 1024, dtype="fp16")
    assert [trial.config for trial in nk.autotune(spec, [SLOW]).trials] == [None, SLOW]


def test_the_tune_command():
    flags = "--head-dim=64 --batch=2 --heads=8 --seq-q=512 --seq-kv=512 --causal --json"
    result = run_command("tune", "attention", *flags.split())
    times = [trial["seconds"] for trial in json.loads(result.stdout)["trials"]]
    assert (result.returncode, len(times) > 2, times) == (0, True, sorted(times))


def test_a_recorded_run_repeats_with_compiling_off(tmp_path):
    script = """
        import numpy as np, nvrtc_kernels as nk
        x, q = np.ones((64, 63), "float16"), np.ones((1, 2, 9, 32), "float16")
        config = nk.GemmConfig(tile=(64, 64, 64), stages=3)
        results = nk.gemm(x, x.T), nk.gemm(x, x.T, config=config), nk.attention(q, q, q)
        print(*map(np.max, results))
    """
    manifest, fresh = tmp_path / "run.toml", {"NVRTC_KERNELS_CACHE": str(tmp_path / "fresh")}
    assert run_script(script, NVRTC_KERNELS_RECORD=str(manifest)) == "63.0 63.0 1.0"
    assert run_command("precompile", manifest, **fresh).returncode == 0
    assert run_script(script, NVRTC_KERNELS_NO_COMPILE="1", **fresh) == "63.0 63.0 1.0"
