import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.gpu.test_gemm import assert_passes, candidate, exact_product

MOST = 2**31 - 1


def by_groups(a, b, ends):
    expected, start = a.new_zeros(len(a), b.shape[-1]), 0
    for weights, end in zip(b, ends, strict=True):
        end = max(start, min(end, len(a)))
        expected[start:end], start = exact_product(a[start:end], weights), end
    return expected


@pytest.mark.parametrize("index", range(len(nk.candidates(nk.GroupedGemmSpec(), "sm_90a"))))
def test_every_candidate(index):
    config = candidate(nk.GroupedGemmSpec(), index)
    assert_passes(nk.GroupedGemmSpec(3000, 1320, 264, groups=40), config)


def test_a_graph_replays_with_other_groups(torch, integers):
    a, b, out = integers(700, 72), integers(4, 72, 136), integers(700, 136)
    offsets, graph = torch.zeros(4, device="cuda", dtype=torch.int32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        nk.grouped_gemm(a, b, offsets, out=out)
    for ends in ([1, 2, 3, 700], [0, 0, 0, 0], [700] * 4, [130, 130, 515, 650]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert torch.equal(out, by_groups(a, b, ends))


@pytest.mark.parametrize(
    "ends", [[200, 100, 300], [-5, -MOST - 1, 50], [100, 301, 10**6], [MOST, -MOST, MOST]]
)
def test_bad_offsets_stay_in_bounds(torch, integers, ends):
    a, b, fenced = integers(300, 72), integers(3, 72, 136), integers(900, 136).fill_(7)
    offsets = torch.tensor(ends, device="cuda", dtype=torch.int32)
    nk.grouped_gemm(a, b, offsets, out=fenced[300:600])
    assert torch.equal(fenced[300:600], by_groups(a, b, ends))
    assert (fenced[:300] == 7).all()
    assert (fenced[600:] == 7).all()


def test_nan_stays_within_its_group_and_out_of_the_padding():
    a, b = np.ones((100, 64), "float16"), np.ones((3, 64, 64), "float16")
    a[90:], b[1] = np.nan, np.nan
    d = nk.grouped_gemm(a, b, np.int32([10, 20, 90]), epilogue="acc + 1")
    np.testing.assert_array_equal(d[:, 0], np.repeat([65, np.nan, 65, 0], [10, 10, 70, 10]))


def test_no_groups_give_zeros():
    a, b = np.ones((9, 8), "float16"), np.ones((0, 8, 8), "float16")
    np.testing.assert_array_equal(nk.grouped_gemm(a, b, np.int32([])), 0 * a)


def test_thousands_of_groups():
    assert_passes(nk.GroupedGemmSpec(5000, 64, 64, groups=3000))
