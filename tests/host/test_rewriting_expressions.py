"""Printing a tree and simplifying it both keep its value."""

import numpy as np
import pytest

from nvrtc_kernels.core.dtypes import FP32, FP64
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate
from nvrtc_kernels.core.expressions.parse import parse
from nvrtc_kernels.core.expressions.simplify import simplified
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.expressions.tree import Kind, Variable
from nvrtc_kernels.core.expressions.unparse import unparse
from tests.support.expressions import random_expression, random_whole

FLOATS, WHOLES = ("acc", "bias", "gain", "residual", "s"), "gmn"
NAMES = {name: Variable(name, Kind.FLOAT) for name in FLOATS} | {
    "keep": Variable("keep", Kind.BOOL)
}
NAMES |= {name: Variable(name, Kind.INT, (0, 99)) for name in WHOLES}


def tree_of(text):
    return parse(
        read_text(text.replace("ids[", "abs(").replace("]", ")"), "epilogue"), NAMES, {}
    ).tree


def value(tree, real=FP64, **given):
    rng = np.random.default_rng(0)
    known = {name: rng.standard_normal(300) for name in FLOATS} | {"keep": rng.random(300) < 0.5}
    known |= {name: rng.integers(0, 99, 300, np.int32) for name in WHOLES} | given
    return evaluate(tree, {name: Bounded(np.asarray(x)) for name, x in known.items()}, real).value


def random_arithmetic(rng, depth):
    if depth == 0:
        return rng.choice(["acc", "bias", "1", "0.5", "-3.7", "2", "m"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "(-{})", "({} / 3)", "({} ** 2)"]
    forms += [
        "tanh({})",
        "(1 - erf({}))",
        "(1 + tanh({}))",
        "({} / (1 + exp(tanh({}))))",
        "(1 - tanh({}) ** 2)",
    ]
    return rng.choice(forms).format(
        *(random_arithmetic(rng, rng.integers(depth // 2, depth)) for _ in range(2))
    )


@pytest.mark.parametrize("draw", [random_expression, random_whole, random_arithmetic])
def test_a_printed_tree_reads_back_with_the_same_values(draw):
    for seed in range(150):
        tree = tree_of(draw(np.random.default_rng(seed), 4))
        again = tree_of(*unparse([tree]))
        np.testing.assert_array_equal(value(again), value(tree), err_msg=str(seed), strict=True)


def test_a_simplified_tree_has_the_same_values():
    for seed in range(400):
        tree = tree_of(random_arithmetic(np.random.default_rng(seed), 5))
        wanted = value(tree)
        room = 1e-9 * (1 + np.abs(wanted).max())
        np.testing.assert_allclose(value(*simplified([tree])), wanted, 0, room, err_msg=str(seed))


@pytest.mark.parametrize(
    ("text", "acc", "wanted"),
    [
        ("(acc - 1000001) * 0.1", 1000001.0, 0),
        ("acc * 1e-30 * (acc * 1e-30)", 2.0**100, np.float32(2.0**100 * 1e-30) ** 2),
        ("acc * 0", np.inf, np.nan),
        ("acc + -1e999", 1.0, -np.inf),
    ],
)
def test_moving_a_constant_neither_cancels_nor_overflows(text, acc, wanted):
    np.testing.assert_allclose(value(*simplified([tree_of(text)]), FP32, acc=acc), wanted, 1e-6)


def test_a_decomposed_gelu_needs_no_tanh_and_no_factors():
    tree = tree_of("acc * 0.5 * (1 + tanh(0.75 * (acc + 0.04 * acc ** 3)))")
    assert unparse(simplified([tree])) == ["acc * sigmoid(fma(acc * acc * acc, 0.04, acc) * 1.5)"]


def test_names_cannot_make_a_tree_explode():
    doublings = " + ".join(f"(t{i + 1} := t{i} + t{i})" for i in range(40))
    with pytest.raises(SpecError, match="grows to over"):
        tree_of(f"(t0 := acc) + {doublings}")
