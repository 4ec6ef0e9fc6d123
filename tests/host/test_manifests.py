import time

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.deploy.manifest import read_manifest
from nvrtc_kernels.deploy.precompile import Warming
from nvrtc_kernels.plans.recorder import record
from tests.support.processes import ROOT, run_command, run_script
from tests.support.scaled_calls import GEMM_KINDS, QUANTIZE_KINDS

CLEAN = (ROOT / "examples" / "kernels.toml").read_text()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernels.toml"


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_manifest(path)


def test_epilogues_and_groups(path):
    text = """
        [[grouped_gemm]]
        epilogue = ["gelu(acc + bias)", "relu(acc + bias)"]
        inputs = { bias = "BFloat16[ n ]" }
    """
    assert [spec for spec, _ in read(path, text).entries] == [
        nk.GroupedGemmSpec(epilogue=f"{name}(acc + bias)", inputs={"bias": "bf16[n]"})
        for name in ("gelu", "relu")
    ]


def test_lists_multiply_out(path):
    manifest = read(path, CLEAN)
    assert manifest.targets == ["sm_90a"]
    assert manifest.entries == [
        (nk.GemmSpec(range(1, 4097), 4096, 4096), None),
        (nk.GemmSpec(range(1, 4097), 6144, 4096), None),
        (nk.AttentionSpec(128, dtype="fp16", causal=True), None),
    ]


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace('"bf16"', '"BF16"').replace('"fp16"', '"torch.float16"'),
        CLEAN.replace('"bf16"', '"bfloat16"').replace("1..4096", "1 .. 4096").rstrip(),
        CLEAN.replace("[[gemm]]", "[gemm]").replace('["sm_90a"]', '"sm_90a"'),
        "format = 1\n" + CLEAN.replace("k = 4096", 'k = "4096"'),
    ],
    ids=range(6),
)
def test_files_as_people_type_them(path, typed):
    assert read(path, typed) == read(path, CLEAN)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("dtype", "dtpye"), r"\[\[gemm\]\] number 1 .*'dtpye'. Did you mean 'dtype'"),
        (CLEAN.replace("[[attention]]", "[[atention]]"), "Did you mean 'attention'"),
        (CLEAN + "config = { tiles = [64, 64] }", "Did you mean 'tile'"),
        (CLEAN + 'target = "sm_90a"', "Move it above"),
        (CLEAN.replace('"1..4096"', "1..4096"), "line .* take quotes"),
        (CLEAN.replace("true", '"false"'), "causal is 'false'"),
        (CLEAN.replace("head_dim = 128", ""), "lacks the key 'head_dim'"),
        (CLEAN.replace("[4096, 6144]", "[]"), "empty list for n"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("format = 2\n" + CLEAN, "format is 2"),
        ("gemm = 3", "gemm is 3"),
        ("", "no specs"),
    ],
    ids=range(12),
)
def test_a_bad_manifest_names_its_file_and_the_cause(path, content, words):
    with pytest.raises(nk.SpecError, match=f"kernels.toml: .*{words}"):
        read(path, content)


def test_the_command_exits_2_for_a_missing_file(path):
    result = run_command("precompile", path)
    assert (result.returncode, "No such file" in result.stderr) == (2, True)


def test_too_many_specs_are_refused_at_once(path):
    started, many = time.monotonic(), list(range(1, 1001))
    with pytest.raises(nk.SpecError, match="1,000,000,000 specs"):
        read(path, f"[[gemm]]\nm = {many}\nn = {many}\nk = {many}")
    assert time.monotonic() - started < 1


def test_a_long_manifest_needs_just_the_kernels_of_its_specs(path):
    manifest = read(path, f"[[gemm]]\nm = {list(range(1, 9000, 300))}\nn = [64, 4096]\nk = 64")
    wanted = {v.name for spec, _ in manifest.entries for v in spec._variants(HOPPER, None)}
    assert {unit.name for unit in Warming(manifest, None).units} == wanted


def test_a_recording_reads_back_with_no_repeats(path, monkeypatch):
    entries = [
        (nk.GemmSpec(1, 2, 3, layout_d="col"), None),
        (nk.GemmSpec(1, 2, 3), nk.GemmConfig(schedule="tma", tile=(64, 64, 64))),
        (nk.GemmSpec(1, 2, 3), None),
        (nk.AttentionSpec(64, bias="fp32", seq_q=range(1, 9)), nk.AttentionConfig()),
    ]
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(path))
    for entry in entries * 2:
        record(*entry, HOPPER)
    manifest = read_manifest(path)
    assert (manifest.targets, manifest.entries) == (["sm_90a"], entries)


def test_a_recording_adds_to_a_typed_file_or_warns(path, monkeypatch):
    path.write_bytes(("\ufeff" + CLEAN.strip().replace("\n", "\r\n")).encode())
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(path))
    record(nk.GemmSpec(), None, HOPPER)
    assert len(read_manifest(path).entries) == 4
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(path / "inside a file"))
    with pytest.warns(RuntimeWarning, match="Nothing is recorded"):
        record(nk.GemmSpec(), None, HOPPER)


def test_scaled_specs_come_back_from_a_recording(path, monkeypatch):
    specs = [nk.GemmSpec(**kind) for kind in GEMM_KINDS]
    specs += [nk.AttentionSpec(64, dtype_kv="e4m3", mx=True), nk.AttentionSpec(64, dtype="e5m2")]
    specs += [*(nk.QuantizeSpec(**kind) for kind in QUANTIZE_KINDS), nk.DequantizeSpec(rows=5)]
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(path))
    for spec in specs:
        record(spec, None, HOPPER)
    assert read_manifest(path).entries == [(spec, None) for spec in specs]


def test_a_block_typed_as_a_list_is_told_its_name(path):
    with pytest.raises(nk.SpecError, match='such as "1x32"'):
        read(path, "[[quantize]]\nblock = [1, 32]")


@pytest.mark.parametrize(
    "content",
    [
        b"print('my script')\n",
        b"# My notes\n",
        b'[project]\nname = "mine"\n',
        b"gemm = [{ m = 1 }]\n",
        b"format = 2\n",
        b"PK\3\4\xff\xfe",
    ],
)
def test_a_recording_leaves_a_file_that_is_no_manifest_as_it_was(tmp_path, monkeypatch, content):
    (other := tmp_path / "other").write_bytes(content)
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(other))
    with pytest.warns(RuntimeWarning, match="not a manifest to add to"):
        record(nk.GemmSpec(), None, HOPPER)
    assert other.read_bytes() == content


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[gemm]]\nconfig = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a.b" ', "'a'"])
def test_a_key_of_very_many_parts_is_refused(path, form, part):
    with pytest.raises(nk.SpecError, match="over 32 parts"):
        read(path, form.format(".".join([part] * 30_000)))


@pytest.mark.parametrize("form", ["m = {}", "m = [1, {}]", "config = {{ stages = {} }}"])
def test_a_number_too_long_to_print_is_refused(path, form):
    path.write_text("[[gemm]]\n" + form.format("0x" + "f" * 5000))
    result = run_command("precompile", path)
    assert result.returncode == 2
    assert "20,000 bits" in result.stderr


@pytest.mark.parametrize(
    "make",
    [
        lambda x: nk.GemmSpec(m=x),
        lambda x: nk.GemmSpec(layout_a=x),
        lambda x: nk.GemmConfig(stages=x),
        lambda x: nk.AttentionSpec(x),
        lambda x: nk.AttentionSpec(64, causal=x),
    ],
)
def test_such_a_number_is_refused_from_python_too(make):
    with pytest.raises(nk.SpecError):
        make(16**5000)


def test_relative_paths_in_the_settings_outlast_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = """
        import os
        from nvrtc_kernels.core import settings as s
        os.chdir("/")
        print(s.bundle_file(), s.cache_folder(), s.record_file(), s.shared_cache_url())
    """
    names = [f"NVRTC_KERNELS_{x}" for x in ("BUNDLE", "CACHE", "RECORD", "SHARED_CACHE")]
    printed = run_script(script, **{name: name for name in names})
    assert printed.split() == [str(tmp_path / name) for name in names]


def test_a_format_in_quotes_is_not_taken_for_a_newer_one(path):
    with pytest.raises(nk.SpecError, match="without quotes"):
        read(path, 'format = "1"\n[[gemm]]')
