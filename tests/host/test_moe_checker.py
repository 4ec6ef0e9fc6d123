"""The checker must pass an honest result, and fail each kind of wrong one."""

import numpy as np
import pytest

from nvrtc_kernels.testbed.compare import compare
from tests.support.moe_calls import spec_of

SIZES = 60, 256, 192, 5, 3


def in_fp32(given, depth=None, activation=lambda x: x / (1 + np.exp(-x))):
    x, gate, up, down = (
        each.astype(np.float32) for each in (given["x"], *given["w_in"], given["w_out"])
    )
    y, dtype = np.zeros_like(x), given["x"].dtype
    for (t, r), e in np.ndenumerate(given["experts"]):
        if 0 <= e < len(down):
            h = (activation(x[t] @ gate[e]) * (x[t] @ up[e])).astype(dtype).astype(np.float32)
            y[t] += np.float32(given["weights"][t, r]) * (h[:depth] @ down[e, :depth]).astype(dtype)
    return y.astype(dtype)


@pytest.fixture(scope="module")
def forward():
    (sample,) = spec_of("pair", *SIZES)._samples(np.random.default_rng(0))
    reference = sample.spec._reference(sample)["out"]
    return sample.arguments, lambda y: compare("out", y, reference).passed


def test_an_honest_result_passes(forward):
    given, passes = forward
    assert passes(in_fp32(given))


def test_wrong_results_fail(forward):
    given, passes = forward
    one_element = in_fp32(given)
    one_element.flat[np.abs(one_element).argmax()] *= 1.05
    other_expert = given["experts"].copy()
    other_expert[7, 1] = (other_expert[7, 1] + 1) % 5
    assert not passes(one_element)
    assert not passes(np.zeros_like(one_element))
    assert not passes(in_fp32(given, depth=191))
    assert not passes(in_fp32(given | {"experts": other_expert}))
    assert not passes(in_fp32(given, activation=lambda x: x / (1 + np.exp(-1.1 * x))))


@pytest.mark.parametrize("kind", ["pair", "gpt-oss", "one matrix"])
def test_each_gradient_is_held_to_a_few_percent(kind):
    """tests/interop/test_moe.py holds the gradients themselves to PyTorch's."""
    (sample,) = spec_of(kind, *SIZES, backward=True)._samples(np.random.default_rng(0))
    for name, reference in sample.spec._reference(sample).items():
        right = reference.values.astype(np.float32)
        assert compare(name, right, reference).passed
        assert not compare(name, right * 1.05, reference).passed
        assert not compare(name, np.roll(right, 1), reference).passed
