"""Every example in the manual runs. A page's blocks follow one another, as in one script."""

import shlex
import shutil

import pytest

from tests.support.manual import PAGES, blocks, commands
from tests.support.processes import ROOT, run_command, run_script


def pages(has_examples):
    for page in filter(has_examples, PAGES):
        text = "".join(blocks(page, "python") + commands(page))
        needs_hopper = any(word in text for word in ("tile", "hopper", "collective"))
        marks = [pytest.mark.hopper] * needs_hopper + [pytest.mark.slow] * ("collective" in text)
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.fixture(autouse=True)
def scratch_checkout(page, request, tmp_path, monkeypatch):
    for folder in ("examples", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path)
    if page.stem == "tuning":  # its records would steer the other tests
        request.getfixturevalue("empty_cache")


@pytest.mark.parametrize("page", list(pages(lambda page: blocks(page, "python"))))
def test_python(page, request):
    script = "\n".join(blocks(page, "python"))
    if "import torch" in script:
        request.getfixturevalue("torch")
    if "transformers" in script:
        pytest.importorskip("transformers")
    assert run_script(script + "print('finished')").endswith("finished")


@pytest.mark.parametrize("page", list(pages(commands)))
def test_commands(page):
    for line in commands(page):
        program, *arguments = shlex.split(line)
        assert program == "nvrtc-kernels"
        result = run_command(*arguments)
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
