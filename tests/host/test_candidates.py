import pytest

import nvrtc_kernels as nk

SPEC = nk.GemmSpec(4096, 4096, 4096)


def listed(spec=SPEC, **filters):
    return nk.candidates(spec, "sm_90a", **filters)


def test_notes():
    first, *_, last = (nk.notes(SPEC, config, "sm_90a") for config in listed())
    assert first == nk.notes(SPEC, target="sm_90a")
    assert (first.family, first.workspace_bytes, first.sums) == ("hopper", 0, "accurate")
    assert first.shared_bytes == 4 * (128 + 256) * 64 * 2 + 32_768 + 64
    assert last.family == "collective"
    assert nk.notes(nk.GemmSpec(64, 64, 7), target="sm_90a").workspace_bytes == 2 * 64 * 8 * 2
    assert nk.notes(nk.AttentionSpec(128, causal=True), target="sm_90a").workspace_bytes == 256


def test_filters():
    assert listed(family="hopper") + listed(family="Collective") == listed()
    assert len(set(listed())) == len(listed())
    assert (listed(sums="accurate"), listed(sums="fast")) == (listed(), [])
    small = listed(nk.GemmSpec(layout_b="row"), max_shared_bytes=150_000)
    assert [config.tile for config in small] == [(64, 64, 64)]
    assert listed(nk.GemmSpec(64, 64, 7), max_workspace_bytes=0) == []
    with pytest.raises(nk.SpecError, match="Did you mean 'collective'"):
        listed(family="colective")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"schedule": "auto", "epilogue_schedule": "tma"}, "pingpong with no_smem or tma"),
        ({"schedule": "pingpong", "epilogue_schedule": "auto"}, "auto with auto"),
        ({"schedule": "tma", "epilogue_schedule": "tma"}, "does not allow"),
        ({"schedule": "ping-pong"}, "Did you mean 'pingpong'"),
        ({"family": "hopper", "schedule": "tma"}, "has no schedules"),
        ({"schedule": "cooperative", "tile": (64, 128, 64)}, r"Use M in \[128, 256\]"),
        ({"schedule": "pingpong", "tile": (128, 256, 64)}, "at most 16,384"),
        ({"family": "collective", "stages": 8}, "Use at most 7"),
    ],
)
def test_a_collective_config_is_refused_before_compiling(fields, words):
    with pytest.raises(nk.SpecError, match=words):
        nk.build(SPEC, "sm_90a", nk.GemmConfig(**fields))


def test_a_hopper_config_is_refused_for_ampere():
    with pytest.raises(nk.UnsupportedError, match="need Hopper"):
        nk.build(SPEC, "sm_80", nk.GemmConfig(schedule="pingpong"))


def test_auto_means_unset():
    assert nk.GemmConfig(tile="auto", stages="AUTO", cluster="auto") == nk.GemmConfig()
    assert nk.AttentionConfig(tile="auto", stages="auto", split_kv=" Auto") == nk.AttentionConfig()
