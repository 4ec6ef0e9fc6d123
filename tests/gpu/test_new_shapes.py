"""Calls whose shapes were never seen before, which replay the lowering of an earlier one."""

import gc

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.plans import dispatch
from tests.support.folded_calls import FOLDED, VECTORS, folded_call, vector_call


def test_every_count_of_rows_is_right_in_any_order_and_when_it_comes_again(torch, integers):
    x, w, bias = integers(700, 256), integers(200, 256), integers(200)
    expected = (x.double() @ w.double().T + bias).half()
    counts = np.random.default_rng(0).permutation(701).tolist()
    for m in counts + counts[::-3]:
        y = nk.gemm(x[:m], w.T, epilogue="acc + b", inputs={"b": bias})
        assert torch.equal(y, expected[:m]), m


def test_every_step_of_decoding_has_the_bits_of_a_call_lowered_afresh(torch):
    q, (k, v) = torch.randn(2, 8, 1, 64).cuda().half(), torch.randn(2, 2, 2, 900, 64).cuda().half()
    caches = [(k[:, :, :n].clone(), v[:, :, :n].clone()) for n in range(0, 900, 7)]
    results = [nk.attention(q, *cache) for cache in caches]
    for cache, replayed in zip(caches, results, strict=True):
        dispatch.forget_all_forms()
        assert torch.equal(nk.attention(q, *cache), replayed)


def test_a_new_shape_is_still_checked(integers):
    x, w = integers(64, 64), integers(64, 64)
    for n in (16, 24, 32):
        nk.gemm(x[:n, :n], w[:n, :n], out=x[32 : 32 + n, :n])
    with pytest.raises(nk.SpecError, match="Make K the same"):
        nk.gemm(x[:24, :16], w[:24, :24], out=x[32:56, :24])
    with pytest.raises(nk.SpecError, match="out overlaps a"):
        nk.gemm(x[:40, :40], w[:40, :40], out=x[24:, :40])


def test_memory_stays_flat_over_100_000_shapes(torch, integers):
    x, w = integers(400, 64), integers(2000, 64)
    shapes = [(m, 8 * n) for n in range(1, 251) for m in range(1, 401)]
    shapes = [shapes[i] for i in np.random.default_rng(0).permutation(len(shapes))]

    def objects_after(some):
        for m, n in some:
            nk.gemm(x[:m], w[:n].T)
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(shapes[:20_000])
    assert objects_after(shapes[20_000:]) - early < 8000


@pytest.mark.parametrize("shapes", VECTORS, ids=str)
def test_vectors(shapes):
    arguments, expected = vector_call(*shapes)
    np.testing.assert_array_equal(nk.gemm(**arguments), expected, strict=False)


@pytest.mark.parametrize("rows", [(64, 1), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("kind", FOLDED)
def test_a_batch_that_shares_its_weights(kind, rows):
    arguments, expected, _ = folded_call(kind, rows)
    np.testing.assert_array_equal(nk.gemm(**arguments), expected)
