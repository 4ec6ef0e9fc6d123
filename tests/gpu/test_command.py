import json

import pytest

import nvrtc_kernels as nk
from tests.support.processes import ROOT, finish, run_command, run_script, start


def test_demo_launches_checks_and_times():
    result = run_command("demo", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["launched"], report["passed"]) == (0, True, True)
    assert 0 < report["tflops"] < 1100


def test_check_gemm():
    flags = "--m=2048 --n=2048 --k=2048 --l=2 --alpha=1 --beta=0"
    result = run_command("check", "gemm", *flags.split())
    assert result.returncode == 0
    assert result.stdout.count("Passed") == 2


@pytest.mark.parametrize("operator", ["gemm", "grouped-gemm"])
def test_check_with_an_epilogue(operator):
    fused = "--epilogue", "gelu(acc * s + größe)", "--input", "größe=bf16[n]", "--input", "s=float"
    result = run_command("check", operator, "--m=300", "--n=200", "--k=100", *fused)
    assert (result.returncode, "Passed" in result.stdout) == (0, True)


def test_doctor_is_content():
    assert run_command("doctor").returncode == 0


def test_check_notices_a_kernel_that_never_ran(monkeypatch):
    monkeypatch.setattr("nvrtc_kernels.runtime.executable.Executable.run", lambda *_: None)
    report = nk.check(nk.GemmSpec(64, 64, 64))
    assert not report
    assert "4,096 of 4,096 elements are wrong" in str(report)
    assert "To repeat: nvrtc-kernels check gemm --m=64" in str(report)


def test_a_machine_with_only_a_bundle_compiles_nothing(device, tmp_path):
    specs = [nk.GemmSpec(300, 200, 100), nk.AttentionSpec(64, causal=True, seq_q=300, seq_kv=300)]
    nk.precompile(specs, bundle=tmp_path / "a.bundle")
    script = f"""
        import nvrtc_kernels as nk
        from nvrtc_kernels import AttentionSpec, GemmSpec
        print(all(map(nk.check, {specs!r})), nk.stats().misses)
    """
    settings = {
        "NVRTC_KERNELS_BUNDLE": tmp_path / "a.bundle",
        "NVRTC_KERNELS_CACHE": tmp_path / "no",
    }
    assert run_script(script, **settings) == "True 0"
    assert not (tmp_path / "no").exists()


def examples():
    """Less those that download a model, which tests/interop runs on a model of its own."""
    downloading = {ROOT / "examples" / name for name in ("finetune.py", "serving.py")}
    for path in sorted(set(ROOT.glob("examples/*.py")) - downloading):
        marks = [pytest.mark.slow, pytest.mark.hopper] * (
            path.stem in ("collective", "contraction")
        )
        yield pytest.param(path, id=path.name, marks=marks)


@pytest.mark.parametrize("example", list(examples()))
def test_example(example, request):
    if "import torch" in example.read_text():
        request.getfixturevalue("torch")
    if "transformers" in example.read_text():
        pytest.importorskip("transformers")
    if "autotune" in example.read_text():  # its record would steer the other tests
        request.getfixturevalue("empty_cache")
    result = finish(start(example))
    assert result.returncode == 0, result.stderr
