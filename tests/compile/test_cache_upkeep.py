import json
import os
import time
from dataclasses import replace

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core import settings
from nvrtc_kernels.jit import cache, toolchain, upkeep
from nvrtc_kernels.jit.render import unit_of
from nvrtc_kernels.plans import tuning
from tests.support.processes import run_command
from tests.support.tiny_kernels import COMPILED, counting, tiny

pytestmark = pytest.mark.usefixtures("empty_cache")

DAY = 86_400


def report(*arguments, status=0):
    result = run_command("cache", *arguments, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def last_used(kernel, days_ago):
    os.utime(kernel.path / "entry.json", (time.time() - days_ago * DAY,) * 2)
    return kernel


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_of_5000_entries_under_10_mb_the_least_recently_used_go(empty_cache, monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_LIMIT", "10MB")
    model, paths = tiny(), []

    def get(number):
        unit = unit_of("fill", f"// {number}", "sm_90a")
        return cache.get_kernel(unit, lambda unit: replace(model, id=unit.id, source=unit.source))

    for number in range(5000):
        paths.append(get(number).path)
        if number % 100 == 99:
            assert counting(lambda: get(0))[1] == {"hits": 1}
    files, kept = files_in(empty_cache), [n for n, path in enumerate(paths) if path.exists()]
    assert 9e6 * 0.99 < sum(path.stat().st_size for path in files) <= 10e6
    assert len(files) == 4 * len(kept)
    assert kept[0] == 0
    # Those written within one tick of the file system's clock are equally old.
    assert set(range(kept[1] + 50, 5000)) <= set(kept)


def test_a_kernel_larger_than_the_limit_stays_until_the_next(monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_LIMIT", "1")
    first = tiny(1)
    assert first.path.exists()
    assert tiny(2).path.exists()
    assert not first.path.exists()


def test_precompile_fails_if_its_own_kernels_do_not_fit(monkeypatch):
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_LIMIT", "1kB")
    with pytest.raises(nk.Error, match=r"evicted by later ones\. Raise NVRTC_KERNELS_CACHE_"):
        nk.precompile([nk.DequantizeSpec(out_dtype=x) for x in ("fp16", "bf16")], "sm_90a", jobs=1)


@pytest.mark.parametrize(
    ("text", "size"),
    [("", 5e9), ("10MB", 1e7), (" 1.5 gib ", 3 * 2**29), ("2k", 2000), ("77", 77), ("None", None)],
)
def test_sizes_as_people_type_them(monkeypatch, text, size):
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_LIMIT", text)
    assert settings.cache_limit() == size


@pytest.mark.parametrize("text", ["0", "-1", "1,5GB", "big", "1e400", "9" * 400])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("NVRTC_KERNELS_CACHE_LIMIT", text)
    with pytest.raises(nk.SpecError, match="NVRTC_KERNELS_CACHE_LIMIT is"):
        tiny()


def test_list_and_show():
    new, old = tiny(1, name="newer"), last_used(tiny(2, "sm_80", name="older"), 3)
    rows = report("list")["kernels"]
    assert [(row["name"], row["target"]) for row in rows] == [
        ("older", "sm_80"),
        ("newer", "sm_90a"),
    ]
    assert rows[0]["bytes"] == sum(path.stat().st_size for path in old.path.iterdir())
    assert "2 kernels" in run_command("cache", "list").stdout
    for text in (rows[1]["key"][:8], "new", new.path):
        shown = report("show", text)
        assert (shown["id"], shown["registers"]) == (new.id, new.registers)
    for text, message in (("er", "2 kernels match"), ("\x1b[2J", "No kernel matches")):
        result = run_command("cache", "show", text)
        assert (result.returncode, message in result.stderr) == (2, True)
        assert "\x1b" not in result.stderr


def test_any_changed_byte_of_a_record_is_noticed():
    kernel = tiny()
    path, good = kernel.path / "entry.json", (kernel.path / "entry.json").read_bytes()
    for at in range(len(good)):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        assert cache.read_entry(kernel.path) is None, good[at - 20 : at + 1]


def test_verify_finds_damage_and_prune_removes_just_that(monkeypatch):
    good, bad = tiny(1), tiny(2)
    versions = {**toolchain.versions(), "nvrtc": "99.0"}
    monkeypatch.setattr(toolchain, "versions", lambda: versions)
    foreign = tiny(3)
    records = [tuning.store(nk.GemmSpec(m), "GPU", None, 1e-6) for m in (1, 2)]
    assert report("verify") == {"checked": 5, "damaged": []}
    (bad.path / "kernel.cubin").write_bytes(b"")
    records[1].write_text("{")
    assert report("verify", status=1)["damaged"] == [str(bad.path), str(records[1])]
    report("prune")
    paths = [good.path, foreign.path, records[0], bad.path, records[1]]
    assert [path.exists() for path in paths] == [True, True, True, False, False]


@pytest.mark.parametrize(
    "later",
    [
        {"spec": {"sparsity": "2:4"}},
        {"spec": {"dtype": "fp4"}},
        {"config": {"family": "blackwell"}},
        {"operator": "moe"},
        {"driver": 600},
        {"format": 2, "config": "elsewhere"},
    ],
    ids=str,
)
def test_what_a_later_release_stored_is_kept_and_skipped(later):
    spec, entry = nk.GemmSpec(8, 8, 8), tiny().path / "entry.json"
    record = tuning.store(spec, "GPU", nk.GemmConfig(stages=2), 1e-6)
    for path, fields in ((record, later), (entry, {"driver": 600})):
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert report("verify")["damaged"] == []
    report("prune")
    assert record.exists()
    assert entry.exists()
    assert "operator" in later or tuning.look_up(spec, *spec._typical_call(), "GPU") is None


def test_prune_by_size_and_by_age():
    kernels = [last_used(tiny(days), days) for days in (9, 5, 3, 1)]
    names = [str(kernel.path) for kernel in kernels]
    assert report("prune", "--unused-days=4", "--dry-run")["kernels"] == names[:2]
    assert report("prune", f"--max-size={report('list')['bytes'] - 1}")["kernels"] == names[:1]
    assert report("prune", "--unused-days=2")["kernels"] == names[1:3]
    assert [kernel.path.exists() for kernel in kernels] == [False, False, False, True]


@pytest.mark.parametrize("way", ["clear", "prune", "limit"])
def test_only_the_caches_own_files_are_removed(empty_cache, tmp_path, monkeypatch, way):
    kernel, record = tiny(), tuning.store(nk.GemmSpec(), "GPU", None, 1e-6)
    others = [
        empty_cache / "thesis.tex",
        empty_cache / "v1" / "kernel.cu",
        empty_cache / "v1" / "mine" / "kernel.cu",
        empty_cache / "v2" / kernel.path.name / "kernel.cu",
        empty_cache / "tuning" / "v1" / "mine" / "notes.json",
        record.with_name("notes.json"),
        kernel.path / "kernel.sass",
        tmp_path / "elsewhere" / "kernel.cu",
        tmp_path / "elsewhere" / "entry.json",
    ]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    (empty_cache / "v1" / f"link-{'0' * 32}").symlink_to(tmp_path / "elsewhere")
    kept = {record}
    if way == "clear":
        assert report("clear")["tuning_records"] == []
        kept -= {type(record)(x) for x in report("clear", "--tuning")["tuning_records"]}
        assert not kept
    elif way == "prune":
        report("prune", "--max-size=0")
    else:
        monkeypatch.setenv("NVRTC_KERNELS_CACHE_LIMIT", "1")
        kept |= files_in(tiny(1).path)
    assert files_in(tmp_path) == {*others, *kept}
    assert counting(tiny)[1] == COMPILED


def test_a_compile_under_way_is_spared_but_a_dead_ones_remains_are_not(empty_cache):
    draft = empty_cache / "v1" / f"fill-{'0' * 32}" / f".kernel.cu.{'1' * 32}"
    draft.parent.mkdir(parents=True)
    draft.touch()
    assert upkeep.list_entries(empty_cache) == []
    os.utime(draft, (time.time() - DAY,) * 2)
    report("prune")
    assert not draft.parent.exists()


@pytest.mark.parametrize("command", ["list", "verify", "prune", "clear"])
def test_a_cache_that_does_not_exist_is_empty_and_is_not_made(empty_cache, command):
    assert " 0 " in f" {run_command('cache', command).stdout}"
    assert not empty_cache.exists()


def test_a_new_cache_is_private(empty_cache):
    tiny()
    assert empty_cache.stat().st_mode & 0o077 == 0
