import numpy as np
import pytest

from nvrtc_kernels.core.dtypes import FP64
from nvrtc_kernels.core.expressions.derivative import derivative
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate
from nvrtc_kernels.core.expressions.parse import parse
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.expressions.tree import OPERATIONS, Kind, Rule, Variable, apply

X = Variable("x", Kind.FLOAT)


def tree_of(text):
    return parse(read_text(text, "score"), {"x": X}, {}).tree


def value(tree, x):
    return evaluate(tree, {"x": Bounded(np.asarray(x))}, FP64).value


@pytest.mark.parametrize(
    "name", [name for name, x in OPERATIONS.items() if x.rule not in (Rule.BITS, Rule.SHIFT)]
)
def test_each_operation_agrees_with_a_difference_quotient(name):
    operands = [tree_of(text) for text in ("x * x / 2 + x", "1.3 - x / 2", "x + 0.4")]
    if name == "where":
        operands[0] = tree_of("x > 0.3")
    tree = apply("*", X, apply(name, *operands[: OPERATIONS[name].arity]))
    x, step = np.random.default_rng(0).uniform(-2, 2, 200), 1e-6
    wanted = (value(tree, x + step) - value(tree, x - step)) / (2 * step)
    is_defined = np.isfinite(wanted)
    assert is_defined.sum() > 50
    got = value(derivative(tree, X), x)
    np.testing.assert_allclose(got[is_defined], wanted[is_defined], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "slope"),
    [
        ("abs(x)", 0),
        ("relu(x)", 0),
        ("max(x, 0)", 0.5),
        ("clip(x, 0, 1)", 1),
        ("x ** 0", 0),
        ("x ** 2", 0),
        ("0.0 ** (x + 1)", 0),
        ("log(x) if x > 0 else 3 * x", 3),
    ],
)
def test_at_zero_it_follows_pytorch_and_ignores_the_branch_not_taken(text, slope):
    assert value(derivative(tree_of(text), X), 0.0) == slope
