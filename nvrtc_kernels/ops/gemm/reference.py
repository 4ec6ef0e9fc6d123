"""GEMM on the host in float64, and how close a kernel must come to it."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP8, FP64, INT8, INT32, DType, finfo
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate, known_inputs
from nvrtc_kernels.core.expressions.tree import Kind, Variable, apply
from nvrtc_kernels.core.sampling import rows_by_matrix, sample_rows
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES, PAIR
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.quantize.reference import data_of, values_of

Rows = NDArray[np.int64]

# Of |a| @ |b|: four times what cuBLAS needs on normal data, and for MXFP8 on the same values
# in bf16. Its uneven scales leave fewer terms that count, and cuBLAS too exceeds 2^-19 there.
_SUM_ERRORS = {
    "fp32": 2.0**-19,
    "mx": 2.0**-17,
    "accurate fp8": 2.0**-10,
    "fast fp8": 2.0**-9,
    "tf32": 2.0**-9,
    "fp64": 2.0**-48,
}

_MOST_MULTIPLIES = 2**33
_MOST_VALUES, _MOST_FUSED_VALUES = 2**22, 2**19


def gemm_reference(spec: GemmFields, sample: Sample) -> Reference:
    given, epilogue = sample.arguments, spec._epilogue
    weights = given["b"] if epilogue.paired else (given["b"],)
    shape_a, shape_b = data_of(given["a"]).shape, data_of(weights[0]).shape
    batch = () if "offsets" in given else np.broadcast_shapes(shape_a[:-2], shape_b[:-2])
    (m, k), n = shape_a[-2:], shape_b[-1]
    most_values = _MOST_FUSED_VALUES if spec.epilogue else _MOST_VALUES
    budget = min(_MOST_MULTIPLIES // max(n * k, 1), most_values // max(n, 1))
    rows, shape = sample_rows(prod(batch) * m, budget), (*batch, m, n)
    matrices = rows // max(m, 1)
    if "offsets" in given:
        matrices = np.searchsorted(np.maximum.accumulate(given["offsets"]), rows, side="right")

    names = {"g": matrices[:, None], "m": rows[:, None] % max(m, 1), "n": np.arange(n)}
    known = {name: Bounded(values) for name, values in names.items()}
    for name, b in zip(PAIR if epilogue.paired else ("acc",), weights, strict=True):
        known[name] = _acc(spec, sample, b, shape, rows, matrices)
    whole = (shape_b[0], m, n) if "offsets" in given else shape
    known |= known_inputs(spec._formula, given.get("inputs") or {}, whole, COORDINATES)
    tree = spec._formula.tree
    if sample.result_scale is not None:
        known["scale"] = Bounded(_picked(sample.result_scale, shape, rows))
        tree = apply("/", tree, Variable("scale", Kind.FLOAT))
    result = known["acc"] if epilogue.is_plain else evaluate(tree, known, epilogue.real)

    live = (matrices < shape_b[0])[:, None] if "offsets" in given else True
    values, error = (np.where(live, x, np.zeros((len(rows), n))) for x in result)
    return Reference(rows, *_cast(values, error, spec._dtypes[2]))


def _acc(
    spec: GemmFields, sample: Sample, b: Any, shape: Shape, rows: Rows, matrices: Rows
) -> Bounded:
    given, (*batch, m, n) = sample.arguments, shape
    alpha, beta = given.get("alpha", 1.0), given.get("beta", 1.0)
    a, b = values_of(given["a"]), values_of(b)
    if batch:
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    values, magnitudes = np.zeros((2, len(rows), n))
    for matrix, own in rows_by_matrix(matrices, 1):
        if alpha == 0 or ("offsets" in given and matrix == len(b)):
            continue
        index = np.unravel_index(matrix, batch) if batch else ()
        left = a[index][rows[own] % m].astype(np.float64)
        right = (b[matrix] if "offsets" in given else b[index]).astype(np.float64)
        values[own] = alpha * (left @ right)
        if spec._dtypes[0] is INT8:  # its sums are exact, and only what follows is rounded
            magnitudes[own] = np.abs(values[own])
        elif not sample.exact:
            magnitudes[own] = np.abs(alpha * left) @ np.abs(right)
    if given.get("c") is not None and beta != 0:
        addend = beta * _picked(given["c"], shape, rows)
        values += addend
        magnitudes += np.abs(addend)
    if spec._dtypes[0] is INT8 and spec._dtypes[2] is INT32:
        return Bounded(np.rint(values).clip(-(2**63), np.nextafter(2.0**63, 0)))
    return Bounded(values, 0.0 if sample.exact else _SUM_ERRORS[_kind_of_sum(spec)] * magnitudes)


def _kind_of_sum(spec: GemmFields) -> str:
    if spec._converts_to:
        return "mx"
    if spec._dtypes[0] in FP8:
        return f"{spec.precision} fp8"
    return "tf32" if spec.precision == "tf32" else "fp64" if spec._dtypes[0] is FP64 else "fp32"


def _picked(tensor: NDArray[Any], shape: Shape, rows: Rows) -> NDArray[np.float64]:
    whole = np.broadcast_to(tensor, shape)
    return whole[np.unravel_index(rows, shape[:-1])].astype(np.float64)


def _cast(
    values: NDArray[Any], error: NDArray[Any], dtype: DType
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The result and its tolerance. Where there is no error, it must be the rounded value."""
    if dtype in (INT8, INT32):
        ends = np.iinfo(dtype.numpy)
        values = np.nan_to_num(values).clip(ends.min, ends.max)
        rounded, spacing = np.rint(values), np.float64(0.5)
    else:
        limits = finfo(dtype.numpy)
        if dtype in FP8:
            values = values.clip(-float(limits.max), float(limits.max))
        with np.errstate(over="ignore"):
            rounded = values.astype(dtype.numpy).astype(np.float64)
        # Below the smallest normal number, the spacing of a float stops shrinking.
        size = np.maximum(np.nan_to_num(np.abs(values), posinf=0), float(limits.smallest_normal))
        spacing = float(limits.eps) * size
    return np.where(error == 0, rounded, values), np.where(error == 0, 0, spacing + error)
