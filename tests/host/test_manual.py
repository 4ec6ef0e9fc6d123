"""What can be checked of the manual without a GPU."""

import inspect
import re

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.deploy.manifest import read_manifest
from tests.support.manual import FENCED, PAGES, blocks
from tests.support.processes import ROOT, finish, start

SIGNATURES = [
    found
    for page in PAGES
    for found in re.findall(r"(?m)^nk\.(\w+)\(([^)]*)\)", "".join(blocks(page, "text")))
]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)$", FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_every_block_is_of_a_tested_kind(page):
    text = page.read_text()
    assert {language for language, _ in FENCED.findall(text)} <= {"python", "sh", "toml", "text"}
    for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", FENCED.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(("name", "shown"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_a_signature_is_the_real_one(name, shown):
    real = inspect.signature(getattr(nk, name))
    bare = [each.replace(annotation=each.empty) for each in real.parameters.values()]
    text = str(inspect.Signature(bare))[1:-1].replace("'", '"')
    start, has_more, _ = " ".join(shown.split()).partition("...")
    assert text.startswith(start) if has_more else text == start


def test_the_manifest_is_read(tmp_path):
    (text,) = [text for page in PAGES for text in blocks(page, "toml")]
    (tmp_path / "kernels.toml").write_text(text)
    assert len(read_manifest(tmp_path / "kernels.toml").entries) == 3


def test_the_figures_are_those_of_the_committed_results():
    result = finish(start(ROOT / "benchmarks" / "update_docs.py", "--check"))
    assert result.returncode == 0, result.stderr


def test_the_cost_models_regret_is_as_the_manual_says_and_small():
    table = finish(start(ROOT / "benchmarks" / "cost_model" / "fit.py", "--report")).stdout
    assert table in (ROOT / "docs" / "internals" / "gemm.md").read_text()
    means = re.findall(r"\| \d+ \| ([\d.]+)%", table)
    assert 0 < max(map(float, means)) < 2.5
