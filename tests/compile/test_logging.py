import logging

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.jit import toolchain
from tests.support.processes import run_script
from tests.support.tiny_kernels import COMPILED, counting, tiny

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def last_line(caplog):
    caplog.set_level(logging.INFO, "nvrtc_kernels")
    return lambda: caplog.records[-1]


def test_a_compile_is_logged_with_its_spec_and_time(last_line):
    before = nk.stats().compile_seconds
    *_, kernel = nk.build(nk.DequantizeSpec(out_dtype="fp16"), "sm_90a")
    assert kernel.name in last_line().getMessage()
    assert last_line().args["spec"] == '[[dequantize]] out_dtype = "fp16"'
    assert 0 < last_line().args["seconds"] <= nk.stats().compile_seconds - before


def test_each_reason_for_a_miss(last_line, monkeypatch):
    def reason(*arguments):
        tiny(*arguments)
        return last_line().args["reason"]

    assert "never held it" in reason(1)
    assert "only for sm_90a" in reason(1, "sm_80")
    assert "another source" in reason(2)
    (tiny(2).path / "kernel.ptx").write_text("")
    assert "damaged" in reason(2)
    versions = {**toolchain.versions(), "nvidia-cutlass": "9.9"}
    monkeypatch.setattr(toolchain, "versions", lambda: versions)
    assert reason(2).endswith("another toolchain, with nvidia-cutlass 4.2.0.0")


def test_hits_and_misses_are_counted(monkeypatch):
    assert counting(tiny)[1] == COMPILED
    assert counting(tiny)[1] == {"hits": 1}
    monkeypatch.setenv("NVRTC_KERNELS_NO_COMPILE", "1")

    def refused():
        with pytest.raises(nk.CacheMissError, match="another source"):
            tiny(1)

    assert counting(refused)[1] == {"misses": 1}


def test_no_extra_is_imported_unasked():
    script = """
        import sys
        asked = []
        class Watcher:
            find_spec = staticmethod(lambda name, *_: asked.append(name))
        sys.meta_path.insert(0, Watcher)
        import nvrtc_kernels.cli, nvrtc_kernels as nk
        nk.precompile(nk.DequantizeSpec(), "sm_90a")
        print(sorted({"jinja2", "torch", "transformers", "fsspec", "distributed"} & set(asked)))
    """
    assert run_script(script) == "['jinja2']"
