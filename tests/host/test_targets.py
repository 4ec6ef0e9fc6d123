from dataclasses import replace
from types import SimpleNamespace

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.errors import NoDeviceError
from nvrtc_kernels.core.targets import HOPPER, TARGETS, parse_target, target_of_gpu
from nvrtc_kernels.runtime.device import Device
from tests.support.cards import PORTABLE_TARGETS

SPECS = [nk.GemmSpec(), nk.GroupedGemmSpec(), nk.AttentionSpec(128), nk.QuantizeSpec()]


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        (80, "sm_80"),
        (86, "sm_86"),
        (87, "sm_87"),
        (89, "sm_89"),
        (90, "sm_90a"),
        (100, "sm_100"),
        (103, "sm_100"),
        (110, "compute_80"),
        (120, "sm_120"),
        (121, "sm_120"),
        (130, "compute_80"),
    ],
)
def test_a_gpu_gets_the_target_whose_kernels_it_runs(capability, name):
    target = target_of_gpu(capability, 200_000, sm_count=50)
    assert (target.name, target.architecture, target.sm_count) == (name, name, 50)
    assert target.shared_bytes == TARGETS[name].shared_bytes
    assert capability > 121 or parse_target(f"sm_{capability}") == TARGETS[name]


def test_a_partition_gets_the_same_kernels_in_clusters_of_at_most_two():
    spec, config = nk.GemmSpec(320, 288, 2048), nk.GemmConfig(tile=(64, 96, 64), cluster=(4, 2))
    whole, part = (
        spec._lower(*spec._typical_call(), replace(HOPPER, is_partition=each), config)
        for each in (False, True)
    )
    assert [each.steps[0].cluster for each in (whole, part)] == [(8, 1, 1), (2, 1, 1)]
    assert part.variants == whole.variants


def test_an_older_gpu_is_named_with_the_minimum():
    old = SimpleNamespace(name="Tesla T4", target=target_of_gpu(75, 65_536, 40))
    with pytest.raises(NoDeviceError, match=r"Tesla T4 \(sm_75\).* Ampere \(sm_80\)"):
        Device.require_ampere(old)
    with pytest.raises(nk.SpecError, match=r"'sm_70'.* Ampere \(sm_80\)"):
        nk.build(nk.GemmSpec(), "sm_70")


@pytest.mark.parametrize("target", PORTABLE_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec._operator)
def test_every_candidate_is_portable_and_fits(spec, target):
    notes = [nk.notes(spec, config, target.name) for config in nk.candidates(spec, target.name)]
    assert {each.family for each in notes} == {"portable"}
    assert max(each.shared_bytes for each in notes) <= target.shared_bytes


@pytest.mark.parametrize(
    ("spec", "fields", "error", "message"),
    [
        (SPECS[0], {"family": "hopper"}, nk.UnsupportedError, "sm_86.* need Hopper"),
        (SPECS[2], {"family": "hopper"}, nk.UnsupportedError, "sm_86.* need Hopper"),
        (SPECS[0], {"cluster": (2, 1)}, nk.SpecError, "portable kernels have none"),
        (SPECS[0], {"tile": (192, 192, 64)}, nk.SpecError, "no portable kernel.* 128x256"),
        (SPECS[0], {"tile": (128, 256, 64), "stages": 3}, nk.SpecError, "at most 2"),
        (SPECS[2], {"tile": (192, 128)}, nk.SpecError, "no portable kernel"),
        (SPECS[2], {"tile": (128, 128)}, nk.SpecError, "too large for registers"),
        (SPECS[2], {"tile": (128, 64), "stages": 5}, nk.SpecError, "at most 4"),
        (
            nk.GemmSpec(dtype_b="e4m3", scale_b="32x1"),
            {"dequantize": "on_load", "tile": (256, 128, 128)},
            nk.SpecError,
            "too small for 2 stages",
        ),
    ],
)
def test_what_a_target_lacks_is_refused_before_compiling(spec, fields, error, message):
    compiles = nk.stats().compiles
    with pytest.raises(error, match=message):
        nk.build(spec, "sm_86", spec._config_type(**fields))
    assert nk.stats().compiles == compiles


@pytest.mark.parametrize("target", PORTABLE_TARGETS, ids=lambda target: target.name)
def test_few_rows_get_a_short_tile_and_many_a_large_one(target):
    few, many = (nk.candidates(nk.GemmSpec(m, 8192, 8192), target.name)[0] for m in (4, 8192))
    assert few.tile[0] <= 64
    assert many.tile[0] * many.tile[1] >= 128 * 128
