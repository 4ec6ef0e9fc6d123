import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.expressions.tree import bounds_of
from nvrtc_kernels.core.spec import Sample
from tests.support.expressions import (
    CASES,
    RANDOM_INPUTS,
    assert_is_case,
    case_arguments,
    case_spec,
    random_expression,
    random_whole,
)

A = np.ones((4, 8), "float16")
BIAS = np.ones(4, "float32")


def reference(text):
    spec = case_spec(text)
    return spec._reference(Sample("", spec, case_arguments(), exact=True))["out"].values


@pytest.mark.parametrize("text", CASES)
def test_the_reference_gives_each_operation_its_meaning(text):
    assert_is_case(reference(text), text)


@pytest.mark.parametrize("seed", range(200))
def test_whole_numbers_behave_as_in_python(seed):
    text = random_whole(np.random.default_rng(seed), 4)
    code = compile(text, "<epilogue>", "eval")
    expected = [[eval(code, {"m": m, "n": n, "g": 0}) for n in range(16)] for m in range(16)]
    np.testing.assert_array_equal(reference(text), expected, err_msg=text)


def test_the_bounds_on_random_expressions_leave_little_room():
    shares = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        text = random_expression(rng, 4)
        spec = nk.GemmSpec(9, 64, 64, out_dtype="fp32", epilogue=text, inputs=RANDOM_INPUTS)
        _, values, tolerance = vars(spec._reference(next(spec._samples(rng)))["out"]).values()
        shares.append(np.mean(tolerance <= 1e-2 * np.nan_to_num(abs(values)) + 1e-4))
    assert np.mean(shares) > 0.95


@pytest.mark.parametrize(
    ("text", "fault", "words"),
    [
        ("acc + bais", "bais", "Did you mean 'bias'"),
        ("größe + acc.real", "größe", "not known"),
        ("acc + acc.real", "acc.real", "attribute"),
        ("np.tanh(acc)", "np.tanh", "attribute"),
        ("1 + tan(acc)", "tan", "cannot be called"),
        ("__import__('os')", "__import__", "cannot be called"),
        ("acc + 'a'", "'a'", "not allowed"),
        ("acc + (n @ 2)", "n @ 2", "operator"),
        ("1 + (acc << 2)", "acc << 2", "was given a float"),
        ("acc, 1 + sum_n(acc)", "sum_n(acc)", "outermost"),
        ("acc, max_m(acc, 1)", "max_m(acc, 1)", "one argument"),
        ("acc + (n := 2)", "n", "already means something"),
        ("acc + (lambda: 1)", "lambda: 1", "not allowed"),
        ("1 + exp(acc, 2)", "exp(acc, 2)", "Give it 1"),
        ("clip(acc, 0, max=7)", "7", "by position"),
        ("1 + (acc & 1)", "acc & 1", "a float"),
        ("bias[acc]", "acc", "index is a float"),
        ("bias[0:2]", "0:2", "not allowed"),
        ("acc + bias[m, n]", "bias[m, n]", "one index for each axis"),
        ("acc[0] + bias", "acc[0]", "is a number"),
        ("acc + wide", "wide", r"\(5,\), which does not broadcast to \(4, 4\)"),
        ("acc0 + acc", "acc", "not known"),
        ("acc + bias # note", "#", "Remove"),
        ("acc \x1b[2J", "?", "Remove"),
        ("acc + * 2", "*", "not a Python expression"),
        ("-" * 70 + "acc", "-" * 6 + "acc", "over 64 deep"),
        ("acc" + " " * 4093 + "+1", "+", "4,096 is the limit"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_fault_is_pointed_at(text, fault, words):
    with pytest.raises(nk.SpecError, match=words) as caught:
        nk.gemm(A, A.T, epilogue=text, inputs={"bias": BIAS, "wide": np.ones(5, "float32")})
    shown, marks = str(caught.value).splitlines()[-2:]
    assert "".join(x for x, mark in zip(shown, marks, strict=False) if mark == "^") == fault


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"epilogue": "(" * 2000 + "acc" + ")" * 2000}, "epilogue"),
        ({"epilogue": ""}, "not a Python expression"),
        ({"epilogue": np.tanh}, "as a string"),
        ({"inputs": {"bias": BIAS}}, "no epilogue"),
        ({"epilogue": "acc", "inputs": [BIAS]}, "Give a dict"),
        ({"epilogue": "acc + n", "inputs": {"n": 1}}, "Rename it"),
        ({"epilogue": "acc", "inputs": {"my bias": 1}}, "cannot name"),
        ({"epilogue": "acc", "inputs": {f"x{i}": 1 for i in range(17)}}, "16 is the limit"),
        ({"epilogue": "acc + s", "inputs": {"s": 2**64}}, "does not fit"),
        ({"epilogue": "acc0 * acc1"}, "b is one matrix"),
        ({"b": (A.T, A.T)}, "b is a pair"),
        ({"b": (A.T,) * 3, "epilogue": "acc0"}, "tuple of 3"),
        ({"b": (A.T, A.T[:, :2]), "epilogue": "acc0"}, "Make the two alike"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(nk.SpecError, match=words):
        nk.gemm(**{"a": A, "b": A.T} | arguments)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "the spec's are"),
        ({"bias": BIAS.astype("float16")}, "the spec has"),
        ({"bias": 1.0}, "a Python float"),
        ({"bias": BIAS[:, None]}, "varies along m"),
    ],
)
def test_a_plan_holds_a_call_to_its_declarations(inputs, words):
    plan = nk.Plan(nk.GemmSpec(dtype="fp16", epilogue="acc + bias", inputs={"bias": "fp32[n]"}))
    with pytest.raises(nk.SpecError, match=words):
        plan(A, A.T, inputs=inputs)


def test_an_epilogue_may_be_typed_over_several_lines():
    assert nk.GemmSpec(epilogue="\r\n  relu(acc)\t+\n 1 ") == nk.GemmSpec(epilogue="relu(acc) + 1")


@pytest.mark.parametrize(
    ("b", "offsets", "words"),
    [
        (A.T[None, None], np.int32([4]), r"Give \(T, K\) and \(G, K, N\)"),
        (A.T[None], np.int64([4]), "Give int32"),
        (A.T[None], np.int32([0, 4]), "no leading 0"),
        (A.T[None], None, "offsets is None"),
    ],
)
def test_bad_groups_are_refused(b, offsets, words):
    with pytest.raises(nk.SpecError, match=words):
        nk.grouped_gemm(A, b, offsets)


@pytest.mark.parametrize(
    "text",
    ["(m + 50000) * (n + 50000)", "(m - 8) ** 15 + n", "-(m * 2 ** 28) // -1", "m * 2 ** 40 * n"],
)
def test_integers_do_not_wrap(text):
    expected = [[eval(text, {"m": m, "n": n}) for n in range(16)] for m in range(16)]
    np.testing.assert_allclose(reference(text), expected, rtol=2**-23)


@pytest.mark.parametrize("seed", range(100))
def test_a_whole_number_lies_within_its_bounds(seed):
    text = random_whole(np.random.default_rng(seed), 4)
    low, high = bounds_of(case_spec(text)._formula.tree)
    ends = [0, 1, 2, 7, 2**15]
    assert all(low <= eval(text, {"m": m, "n": n, "g": m}) <= high for m in ends for n in ends)


@pytest.mark.parametrize(
    ("text", "shape", "words"),
    [
        ("t[g, n]", (2, 4), "g takes 3 values. Give axis 0 that size, or 1"),
        ("t[g, n]", (3, 1), "n takes 4 values. Give axis 1 that size."),
        ("t[0, m]", (1, 3), "m takes 4 values"),
    ],
)
def test_an_axis_that_is_too_short_for_its_coordinate_is_refused(text, shape, words):
    options = {"epilogue": text, "inputs": {"t": np.ones(shape, "float32")}}
    b = np.stack([A.T] * 3)
    with pytest.raises(nk.SpecError, match=words):
        nk.gemm(A, b, **options)
    with pytest.raises(nk.SpecError, match=words):
        nk.grouped_gemm(A, b, np.int32([1, 2, 4]), **options)


@pytest.mark.parametrize(("shape", "words"), [((2, 16), "b takes 3"), ((3, 15), "i takes 16")])
def test_a_mask_that_would_run_off_its_tensor_is_refused(shape, words):
    q, doc = np.ones((3, 1, 16, 64), "float16"), np.zeros(shape, "int32")
    with pytest.raises(nk.SpecError, match=words):
        nk.attention(q, q, q, mask="doc[b, i] == doc[b, j]", inputs={"doc": doc})


def test_groups_of_int8_that_could_overflow_are_refused():
    a = np.zeros((1, 131_072), "int8")
    with pytest.raises(nk.UnsupportedError, match="Keep K within 131,071"):
        nk.grouped_gemm(a, a.T[None], np.int32([1]))


def test_a_masked_array_is_refused():
    with pytest.raises(nk.UnsupportedError, match="b is a masked array"):
        nk.gemm(A, np.ma.masked_equal(A.T, 1))
