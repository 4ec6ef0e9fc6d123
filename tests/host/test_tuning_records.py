import json

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.plans import tuning

pytestmark = pytest.mark.usefixtures("empty_cache")

GPU = "NVIDIA H100 80GB/HBM3"
WIDE, NARROW = nk.GemmConfig(stages=2), nk.GemmConfig(schedule="tma", tile=(64, 64, 64))


def winner(spec, gpu=GPU):
    return tuning.look_up(spec, *spec._typical_call(), gpu)


def test_the_narrowest_record_that_holds_a_call_wins():
    tuning.store(nk.GemmSpec(range(1, 100), 64, 64), GPU, WIDE, 1e-6)
    tuning.store(nk.GemmSpec(50, 64, 64), GPU, NARROW, 1e-6)
    tuning.store(nk.GemmSpec(51, 64, 64), GPU, None, 1e-6)
    winners = [winner(nk.GemmSpec(m, 64, 64)) for m in (49, 50, 51, 100)]
    assert winners == [WIDE, NARROW, None, None]


def test_a_record_is_for_one_model_of_gpu_and_one_kind_of_spec():
    tuning.store(nk.GemmSpec(), GPU, WIDE, 1e-6)
    assert winner(nk.GemmSpec(8, 8, 8)) == WIDE
    assert winner(nk.GemmSpec(8, 8, 8), "NVIDIA H200") is None
    assert winner(nk.GemmSpec(8, 8, 8, dtype="fp16")) is None


def test_tuning_again_replaces_a_record():
    for config in (WIDE, NARROW):
        path = tuning.store(nk.GemmSpec(), GPU, config, 1e-6)
        assert winner(nk.GemmSpec(8, 8, 8)) == config
    assert json.loads(path.read_text())["format"] == 1


@pytest.mark.parametrize("content", ["", "[]", '{"spec": {}, "config": {"tile": 3}}'])
def test_a_damaged_record_is_passed_over(content, caplog):
    tuning.store(nk.GemmSpec(), GPU, WIDE, 1e-6)
    tuning.store(nk.GemmSpec(8, 8, 8), GPU, NARROW, 1e-6).write_text(content)
    assert winner(nk.GemmSpec(8, 8, 8)) == WIDE
    assert "damaged tuning record" in caplog.text
