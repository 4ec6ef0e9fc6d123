"""`bench --results` and `--plot`."""

import json
from xml.etree import ElementTree

import pytest

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.testbed.bench.results import read_report
from tests.support.processes import NO_GPU, ROOT, run_command

REPORT = ROOT / "tests" / "fixtures" / "v1" / "report.json"


def labels(chart):
    return [each.text for each in ElementTree.parse(chart).iterfind(".//{*}text")]


def test_a_report_of_the_first_format_is_printed_as_it_was_saved():
    result = run_command("bench", "--results", REPORT, "--json", **NO_GPU)
    assert json.loads(result.stdout)["groups"].keys() == {"gemm-large", "compile"}
    large = json.loads(result.stdout)["groups"]["gemm-large"]
    assert (large["mean"], large["worst"]) == (pytest.approx(2), 1)


def test_a_chart_leaves_out_yardsticks_unless_they_are_all_that_is_asked_for(tmp_path):
    for name, groups in (("all.svg", []), ("one.svg", ["compile"])):
        run_command("bench", *groups, "--results", REPORT, "--plot", tmp_path / name, **NO_GPU)
    assert {"gemm-large, vs $cuBLAS$ <&>", "2.00"} <= set(labels(tmp_path / "all.svg"))
    assert "compile, vs a yardstick" not in labels(tmp_path / "all.svg")
    assert "compile, vs a yardstick" in labels(tmp_path / "one.svg")


def test_a_group_brings_the_open_library_that_has_its_cases():
    results = ROOT / "benchmarks" / "results.json"
    printed = run_command("bench", "attention", "host", "--results", results, "--json", **NO_GPU)
    assert list(json.loads(printed.stdout)["groups"]) == ["attention", "attention-fa4", "host"]


def test_the_committed_chart_is_of_the_committed_results(tmp_path):
    results = ROOT / "benchmarks" / "results.json"
    run_command("bench", "--results", results, "--plot", tmp_path / "speed.svg", **NO_GPU)
    assert labels(tmp_path / "speed.svg") == labels(ROOT / "docs" / "speed.svg")


@pytest.mark.parametrize("name", ["results.json", "missing/speed.svg"])
def test_a_bad_place_for_the_chart_is_refused_before_the_run(tmp_path, name):
    result = run_command("bench", "--plot", tmp_path / name, **NO_GPU)
    assert (result.returncode, "--plot is" in result.stderr) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_a_windows_shell_saved_is_the_same(tmp_path, encoding):
    (tmp_path / "a.json").write_text(REPORT.read_text(), encoding, newline="\r\n")
    assert read_report(tmp_path / "a.json") == read_report(REPORT)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "Upgrade"),
        ('"groups"', '"grups"', "groups"),
        ('"ratio": 4', '"ratio": -4', "no run gives"),
        ('"ratio": 4', '"ratio": "4"', "not a report"),
        ("{", " " * 2**22 + "{", "over 4 MiB"),
    ],
    ids=["newer", "foreign", "negative", "text", "large"],
)
def test_a_bad_report_is_refused(tmp_path, old, new, words):
    (tmp_path / "a.json").write_text(REPORT.read_text().replace(old, new, 1))
    with pytest.raises(SpecError, match=words):
        read_report(tmp_path / "a.json")
