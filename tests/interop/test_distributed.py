"""DTensor, DDP and FSDP2: in two processes on mocks of the kernels, and in one on a GPU."""

import pytest

from tests.support.processes import NO_GPU, finish, start


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("check", ["dtensors", "models", "compiled"])
def test_shards_give_what_one_process_does(check, place, request, tmp_path):
    if check == "models":
        pytest.importorskip("transformers")
    if place == "gpu":
        request.getfixturevalue("on_gpu")
    ranks, environment = ((0,), {}) if place == "gpu" else ((0, 1), NO_GPU)
    processes = [
        start("-m", "tests.support.ranks", check, rank, tmp_path / "meeting", **environment)
        for rank in ranks
    ]
    for result in map(finish, processes):
        assert result.returncode == 0, result.stderr
