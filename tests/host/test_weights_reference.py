"""The reference reads each format as its makers define it, and the checker is strict."""

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.ops.weights import reference
from tests.host.test_gemm_checker import judge
from tests.support.weight_calls import SCHEMES, ids


def values(name, **given):
    return reference.values_of_fields(reference.from_checkpoint(name, given), name)


def words(*rows):
    return np.array(rows, np.uint32).view(np.int32)


def test_e2m1_has_the_even_column_in_its_low_nibble():
    data = np.array([[0xF1, 0x35]], np.uint8)
    assert values("mxfp4", data=data, scale=np.uint8([[127]])).tolist() == [[0.5, -6, 3, 1.5]]
    assert values("mxfp4", data=data, scale=np.uint8([[129]])).tolist() == [[2, -24, 12, 6]]


def test_int4_counts_from_minus_eight():
    found = values("int4", data=words([0xFA983210]), scale=np.ones((1, 1), np.float16))
    assert found.tolist() == [[-8, -7, -6, -5, 0, 1, 2, 7]]


def test_awq_has_the_even_columns_first():
    one = np.ones((1, 8), np.float16)
    found = values("awq", data=words([0x76543210]), scale=one, zero=words([0]))
    assert found.T.tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]


@pytest.mark.parametrize(("name", "stored"), [("gptq_v2", 0x8888F080), ("gptq", 0x7777DF6F)])
def test_gptq_zero_points_of_0_and_15(name, stored):
    """In the older format, a zero point of 0 has borrowed from its neighbour."""
    found = values(
        name, data=words([0] * 8), scale=np.ones((1, 8), np.float16), zero=words([stored])
    )
    assert (-found[:, 0]).tolist() == [0, 8, 0, 15, 8, 8, 8, 8]


@pytest.mark.parametrize("which", [0, -1])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", [SCHEMES[i] for i in (0, 3, 6, 7, 8)], ids=ids)
def test_the_checker_passes_rounded_weights_and_nothing_worse(kind, dtype, which):
    spec, wide = nk.GemmSpec(40, 56, 1024, dtype=dtype, **kind), parse_dtype(dtype).numpy
    sample = list(spec._samples(np.random.default_rng(0)))[which]
    a, b = (
        sample.arguments["a"].astype(np.float64),
        reference.values_of_packed(sample.arguments["b"]),
    )
    honest = (a @ b.astype(wide).astype(np.float64)).astype(wide)
    assert judge(sample, honest).passed

    one_wrong = honest.copy()
    one_wrong.flat[honest.argmax()] *= 1.03
    dropped_slice = (a[..., 16:] @ b[..., 16:, :]).astype(wide)
    for wrong in (one_wrong, np.zeros_like(honest), dropped_slice):
        assert not judge(sample, wrong).passed
