import pytest

import nvrtc_kernels as nk
from tests.gpu.test_gemm import assert_passes, exact_product
from tests.support.collective import OTHERS, TOUR
from tests.support.processes import run_command

pytestmark = [pytest.mark.slow, pytest.mark.hopper]


def test_the_five_schedules():
    flags = "--family collective --m=2048 --n=2048 --k=2048 --l=2"
    result = run_command("check", "gemm", *flags.split())
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Passed  2 x 2048x2048x2048, small integers: exact") == 5
    assert result.stdout.count("--dtype=fp16") == result.stdout.count("--layout-d=col") == 5


@pytest.mark.parametrize(("fields", "config"), TOUR + OTHERS)
def test_shapes_batches_and_scalars(fields, config):
    """Counts of tiles that are not powers of two take a path of their own in CUTLASS."""
    for shape, batch, beta in (
        ((1400, 1160, 200), 3, -2),
        ((333, 1953, 7), 1, 0),
        ((8, 8, 0), 5, 1),
    ):
        assert_passes(nk.GemmSpec(*shape, batch=batch, **fields), config, alpha=0.5, beta=beta)


@pytest.mark.parametrize("config", [TOUR[2][1], TOUR[4][1]])
def test_broadcasts_and_c_in_place(torch, integers, config):
    a, b, c = integers(2, 1, 200, 64), integers(3, 72, 64).mT, integers(72)
    expected = exact_product(a, b)
    out = nk.gemm(a, b, c, config=config)
    assert torch.equal(out, expected + c)
    assert torch.equal(nk.gemm(a, b, out, beta=-1, out=out, config=config), -c.expand_as(out))
    assert torch.equal(nk.gemm(a, b, out=out.fill_(float("nan")), config=config), expected)


def test_a_batch_of_70000(torch, integers):
    a, b = integers(70_000, 8, 16), integers(70_000, 8, 16).mT
    assert torch.equal(nk.gemm(a, b, config=TOUR[0][1]), exact_product(a, b))
    with pytest.raises(nk.UnsupportedError, match="Use a persistent one"):
        nk.gemm(a, b, config=TOUR[2][1])


def test_graphs_and_a_new_shape_inside_a_capture(torch, integers):
    plan = nk.Plan(nk.GemmSpec(dtype="fp16"), TOUR[4][1])
    graph = nk.Graph([plan.bind(integers(64, 64), integers(64, 64).T)])
    a, b = integers(700, 128), integers(904, 128).T
    graph.update([plan.bind(a, b, alpha=2)])
    assert torch.equal(graph.launch()[0], 2 * exact_product(a, b))

    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        result = plan(a[:300], b)
    a.neg_()
    captured.replay()
    assert torch.equal(result, exact_product(a[:300], b))
