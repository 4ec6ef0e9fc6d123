"""The host reference, against figures that were worked out apart from it."""

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import E4M3, E5M2, E8M0, FP32
from nvrtc_kernels.ops.quantize.reference import quantize_on_host, tiled_offsets, values_of

CODES = np.arange(256, dtype=np.uint8)


def decode(code, dtype):
    bits, bias = (3, 7) if dtype is E4M3 else (2, 15)
    exponent, mantissa = divmod(code & 0x7F, 2**bits)
    if code & 0x7F == 0x7F or (dtype is E5M2 and exponent == 31):
        size = np.nan if mantissa else np.inf
    else:
        size = (mantissa / 2**bits + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
    return -size if code & 0x80 else size


def mx(x, dtype=E4M3, **options):
    return quantize_on_host(np.asarray(x, np.float32), dtype.numpy, E8M0.numpy, (1, 32), **options)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_under_every_scale(dtype):
    data = np.tile(CODES, (256, 1)).view(dtype.numpy)
    powers = np.array([2.0 ** (byte - 127) for byte in range(255)] + [np.nan])[:, None]
    expected = np.array([decode(code, dtype) for code in range(256)]) * powers
    for scale in (CODES, CODES.view(ml_dtypes.float8_e8m0fnu)):
        np.testing.assert_array_equal(values_of(nk.Scaled(data, scale[:, None])), expected)
    np.testing.assert_array_equal(expected[127], data[0].astype(np.float64))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_finite_code_comes_back_and_ties_go_to_even(dtype):
    codes = CODES[np.isfinite(CODES.view(dtype.numpy))]
    values = codes.view(dtype.numpy).astype(np.float32)
    positive = values[: len(values) // 2]
    x = np.concatenate([values, (positive[:-1] + positive[1:]) / 2])
    result = quantize_on_host(x[None], dtype.numpy, FP32.numpy)
    assert result.scale == 1
    evens = [code + code % 2 for code in range(len(positive) - 1)]
    assert result.data.view(np.uint8)[0].tolist() == [*codes, *evens]


def test_the_exponent_rounds_up_and_has_its_special_cases():
    amaxes = [1, 1.75, 1.8, 448, 449, 0, 1e-45, 3e38, np.inf, np.nan]
    assert mx(np.c_[amaxes]).scale.view(np.uint8)[:, 0].tolist() == [
        *(119, 119, 120, 127, 128),
        *(0, 0, 247, 255, 255),
    ]
    assert mx([[57344], [57345]], E5M2).scale.view(np.uint8)[:, 0].tolist() == [127, 128]


def test_an_fp32_scale_is_amax_over_the_largest_or_else_one():
    x = np.array([[3, -896], [0, 0]], np.float32)
    assert quantize_on_host(x, E4M3.numpy, FP32.numpy, per="row").scale.tolist() == [[2], [1]]


def test_the_offsets_of_the_128x4_layout():
    offsets, size = tiled_offsets((256, 8), (1, 32))
    entries = [(1, 0), (32, 0), (33, 2), (127, 3), (5, 6), (128, 0), (200, 5)]
    assert [offsets[entry] for entry in entries] == [16, 4, 22, 511, 594, 1024, 1673]
    assert sorted(offsets.ravel()) == list(range(size))


def test_the_offsets_of_v():
    offsets, _ = tiled_offsets((2, 2, 16, 128), (32, 1))
    places = [(0, 0, 0, 1), (0, 0, 32, 0), (0, 0, 128, 0), (0, 1, 0, 0), (1, 1, 511, 127)]
    assert [offsets[b, h, t // 32, d] for b, h, t, d in places] == [16, 1, 512, 2048, 8191]
    wide, _ = tiled_offsets((2, 2, 16, 256), (32, 1))
    assert (wide[0, 1, 0, 0], wide[0, 0, 0, 128]) == (2048, 8192)


def test_padding_is_zero():
    scale = mx(np.ones((130, 33)), layout="128x4").scale.view(np.uint8)
    assert (scale.size, np.count_nonzero(scale)) == (1024, 130 * 2)


@pytest.mark.parametrize("shape", [(200, 70), (3, 200, 70), (2, 3, 200, 170)])
@pytest.mark.parametrize(
    "options",
    [{}, {"per": "row"}, {"block": (1, 128)}]
    + [{"block": block, "layout": "128x4"} for block in ((1, 32), (32, 1))],
    ids=str,
)
def test_a_transpose_has_the_transposed_values(shape, options):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-9, 9, shape)
    scaled = quantize_on_host(x, E4M3.numpy, E8M0.numpy, **options)
    np.testing.assert_array_equal(values_of(scaled.mT), values_of(scaled).mT)
    assert (scaled.mT.mT.block, scaled.mT.mT.layout) == (scaled.block, scaled.layout)
    assert np.abs(values_of(scaled) - x).max() <= np.abs(x).max() / 16


def test_the_transpose_of_a_vector_of_scales():
    scaled = nk.Scaled(np.ones((2, 3), E4M3.numpy), np.float32([1, 2, 4]))
    assert values_of(scaled.mT).tolist() == [[1, 1], [2, 2], [4, 4]]
