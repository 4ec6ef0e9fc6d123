"""The shapes, dtypes and refusals of an epilogue's results, and what the checker makes of them."""

import shlex
import tomllib

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.ops.gemm.options import gemm_call
from nvrtc_kernels.runtime.arrays import host
from nvrtc_kernels.testbed.check import check_command
from nvrtc_kernels.testbed.compare import compare

EPILOGUE = "acc + 1, sum_n(acc), max_m(acc)"


def results_of(a, b, **options):
    call = gemm_call(*(np.zeros(x, "float16") for x in (a, b)), None, None, options)
    tensors = {name: host.describe(name, x) for name, x in call.arrays.items()}
    results = next(nk.GemmSpec._implied(tensors, call.options))._results(tensors, call.options)
    return [(each.shape, each.dtype.name) for each in results]


@pytest.mark.parametrize(
    ("a", "b", "shapes"),
    [
        ((2, 3, 8), (8, 5), [(2, 3, 5), (2, 3), (2, 5)]),
        ((8,), (2, 8, 5), [(2, 5), (2,), (2, 5)]),
        ((3, 8), (8,), [(3,), (3,), ()]),
    ],
)
def test_shapes_and_default_dtypes(a, b, shapes):
    assert results_of(a, b, epilogue=EPILOGUE) == list(
        zip(shapes, ("fp16", "fp32", "fp32"), strict=True)
    )


@pytest.mark.parametrize(
    ("epilogue", "out_dtype", "dtypes"),
    [
        (EPILOGUE, "e4m3", ["e4m3", "fp32", "fp32"]),
        (EPILOGUE, [None, np.float16, None], ["fp16", "fp16", "fp32"]),
        ("sum_m(acc)", "bf16", ["bf16"]),
    ],
)
def test_out_dtype(epilogue, out_dtype, dtypes):
    found = results_of((3, 8), (8, 5), epilogue=epilogue, out_dtype=out_dtype)
    assert [dtype for _, dtype in found] == dtypes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_dtype": ("fp16", "fp32")}, "has 2 entries, but the epilogue has 3"),
        ({"out_dtype": (None, "int8", None)}, "sum_n's dtype is int8"),
        ({"out": (None, np.zeros(5, "float32"))}, r"out\[1\] is fp32 of shape \(5,\)"),
        ({"out": (None, None, None, np.zeros(3))}, r"no result for out\[3\]"),
        ({"epilogue": "acc," * 9}, "It has 9 results"),
        ({"epilogue": "()"}, "It has 0 results"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(nk.Error, match=message):
        nk.gemm(
            np.zeros((3, 8), "float16"),
            np.zeros((8, 5), "float16"),
            **{"epilogue": EPILOGUE} | options,
        )


def test_a_spec_survives_a_manifest_and_a_command():
    spec = nk.GroupedGemmSpec(epilogue=EPILOGUE, along="k", out_dtype=("fp32", "bf16", None))
    assert nk.GroupedGemmSpec(**tomllib.loads(spec._manifest_entry())["grouped_gemm"][0]) == spec
    flags = (word[2:].split("=", 1) for word in shlex.split(check_command(spec, None))[3:])
    assert nk.GroupedGemmSpec(**{name.replace("-", "_"): x for name, x in flags}) == spec


@pytest.mark.parametrize("along", [None, "m", "k"])
def test_the_checker_takes_right_reductions_and_rejects_a_dropped_term(along):
    fields = {"m": 70, "n": 40, "k": 90, "epilogue": "sum_n(acc), sum_m(acc), max_m(acc)"}
    spec = (
        nk.GroupedGemmSpec(**fields, groups=3, along=along)
        if along
        else nk.GemmSpec(**fields, batch=3)
    )
    sample = next(spec._samples(np.random.default_rng(1)))
    a, b = (sample.arguments[name].astype("float32") for name in "ab")
    groups = (
        np.arange(70 if along == "m" else 90)[:, None] >= sample.arguments.get("offsets", 0)
    ).sum(1)
    member = groups == np.arange(3)[:, None]
    acc = (a * {None: 1, "m": member[..., None], "k": member[:, None]}[along]) @ b
    tops = np.where(member[..., None], acc, -np.inf) if along == "m" else acc
    references = spec._reference(sample)

    def passed(acc, tops):
        results = acc.sum(2).sum(0) if along == "m" else acc.sum(2), acc.sum(1), tops.max(1)
        return [
            compare(x, y.astype("float32"), references[x]).passed
            for x, y in zip(references, results, strict=True)
        ]

    assert passed(acc, tops) == [True] * 3
    place = np.unravel_index(tops.argmax(), tops.shape)
    acc[place] = tops[place] = 0
    assert passed(acc, tops) == [False] * 3


def test_a_batch_invariant_reduction_of_rows_has_one_kernel():
    def kernels(**fields):
        specs = (nk.GemmSpec(m, 1024, 512, epilogue="sum_n(acc)", **fields) for m in (1, 100, 9000))
        return {x._lower(*x._typical_call(), HOPPER, None).steps[0].variant for x in specs}

    assert len(kernels(batch_invariant=True)) == 1 < len(kernels())
