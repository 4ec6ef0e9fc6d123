"""GEMM on the host in float64, and how close a kernel must come to it."""

from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import BOOL, E8M0, FP8, FP64, INT8, INT32, DType, finfo
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate, known_inputs
from nvrtc_kernels.core.expressions.tree import Expression, Kind, Variable, apply
from nvrtc_kernels.core.formats import MXFP8
from nvrtc_kernels.core.sampling import rows_by_matrix, sample_rows
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES, PAIR
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.results import Reduction
from nvrtc_kernels.ops.gemm.shapes import Groups
from nvrtc_kernels.ops.quantize.reference import data_of, values_of
from nvrtc_kernels.ops.weights.packed import PackedWeights
from nvrtc_kernels.ops.weights.reference import values_of_packed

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


def gemm_references(spec: GemmFields, sample: Sample) -> dict[str, Reference]:
    """Whole rows serve the matrices and the rows' reductions, and whole columns the rest."""
    product = _Product(spec, sample)
    *batch, m, n = product.shape
    most_values = _MOST_FUSED_VALUES if spec.epilogue else _MOST_VALUES
    budget = min(_MOST_MULTIPLIES // max(product.depth, 1), most_values)
    all_rows, all_columns = np.arange(prod(batch) * m), np.arange(n)
    rows = sample_rows(len(all_rows), budget // max(n, 1))
    columns = sample_rows(n, budget // max(len(all_rows), 1))
    by_rows, by_columns = (
        cache(partial(product.known, *place))
        for place in ((rows, all_columns), (all_rows, columns))
    )
    references = {}
    results = zip(spec._parts.names.items(), spec._formula.trees, spec._result_dtypes, strict=True)
    for (name, reduction), tree, dtype in results:
        if reduction and reduction.coordinate == "m":
            matrices, terms = product.evaluate(tree, by_columns())
            each = [Bounded(*(x[matrices == i] for x in terms)) for i in range(product.count)]
            lines = [_reduce(spec, reduction, Bounded(*(x.T for x in own))) for own in each]
            places = (np.arange(product.count)[:, None] * n + columns).ravel()
            result = Bounded(*(np.ravel([x[i] for x in lines]) for i in range(2)))
        else:
            if name == "out" and sample.result_scale is not None:
                tree = apply("/", tree, Variable("scale", Kind.FLOAT))
            places, (_, result) = rows, product.evaluate(tree, by_rows())
            result = _reduce(spec, reduction, result) if reduction else result
        references[name] = Reference(places, *as_result(*result, dtype))
    return references


class _Product:
    """A sample's `acc`, and its other names, at any rows of the batch and any columns."""

    def __init__(self, spec: GemmFields, sample: Sample) -> None:
        self._spec, self._sample, given = spec, sample, sample.arguments
        self._weights = given["b"] if spec._epilogue.paired else (given["b"],)
        shape_a, shape_b = data_of(given["a"]).shape, data_of(self._weights[0]).shape
        (m, self.depth), n = shape_a[-2:], shape_b[-1]
        self._ends = np.maximum.accumulate(given.get("offsets", [0])).clip(0)
        self._batch = np.broadcast_shapes(shape_a[:-2], shape_b[:-2])
        if spec._groups is not Groups.NONE:
            self._batch = (len(self._ends),)
        self.count = prod(self._batch)
        self.shape = (m, n) if spec._is_grouped else (*self._batch, m, n)

    def known(self, rows: Rows, columns: Rows) -> dict[str, Bounded]:
        spec, sample, (m, n) = self._spec, self._sample, self.shape[-2:]
        matrices = rows // max(m, 1)
        if spec._is_grouped:
            matrices = np.searchsorted(self._ends, rows, side="right")
        names = {"g": matrices[:, None], "m": rows[:, None] % max(m, 1), "n": columns}
        known = {name: Bounded(values) for name, values in names.items()}
        for name, b in zip(PAIR if spec._epilogue.paired else ("acc",), self._weights, strict=True):
            known[name] = self._acc(b, rows, columns, matrices)
        if sample.result_scale is not None:
            known["scale"] = Bounded(_picked(sample.result_scale, self.shape, rows)[:, columns])
        inputs, whole = sample.arguments.get("inputs") or {}, (*self._batch, m, n)
        return known | known_inputs(spec._formula, inputs, whole, COORDINATES)

    def evaluate(self, tree: Expression, known: dict[str, Bounded]) -> tuple[Rows, Bounded]:
        """Each row's matrix, and the values. Rows past the last group are zero."""
        epilogue, matrices = self._spec._epilogue, known["g"].value
        result = known["acc"] if epilogue.is_plain else evaluate(tree, known, epilogue.real)
        zeros = np.zeros((len(matrices), len(known["n"].value)))
        return matrices[:, 0], Bounded(*(np.where(matrices < self.count, x, zeros) for x in result))

    def _acc(self, b: Any, rows: Rows, columns: Rows, matrices: Rows) -> Bounded:
        spec, sample, given = self._spec, self._sample, self._sample.arguments
        alpha, beta = given.get("alpha", 1.0), given.get("beta", 1.0)
        a, b = (
            np.broadcast_to(x, (*self._batch, *x.shape[-2:]))
            for x in (values_of(given["a"]), values_of_weights(b))
        )
        values, magnitudes, rounding = np.zeros((3, len(rows), len(columns)))
        for matrix, own in rows_by_matrix(matrices, 1):
            if alpha == 0 or matrix == self.count:
                continue
            index, summed = np.unravel_index(matrix, self._batch), slice(None)
            if spec._groups is Groups.ALONG_K:
                summed = slice(self._ends[matrix - 1] if matrix else 0, self._ends[matrix])
            left = a[index][rows[own] % self.shape[-2], summed].astype(np.float64)
            right = b[index][summed][:, columns].astype(np.float64)
            values[own] = alpha * (left @ right)
            if spec._dtypes[0] is INT8:  # its sums are exact, and only what follows is rounded
                magnitudes[own] = np.abs(values[own])
            elif not sample.exact:
                magnitudes[own] = np.abs(alpha * left) @ np.abs(right)
                rounding[own] = _rounding_of_weights(spec, alpha * left, right)
        if given.get("c") is not None and beta != 0:
            addend = beta * _picked(given["c"], self.shape, rows)[:, columns]
            values += addend
            magnitudes += np.abs(addend)
        if spec._dtypes[0] is INT8 and INT32 in spec._result_dtypes:
            return Bounded(np.rint(values).clip(-(2**63), np.nextafter(2.0**63, 0)))
        return Bounded(
            values, 0.0 if sample.exact else _SUM_ERRORS[_kind_of_sum(spec)] * magnitudes + rounding
        )


def _rounding_of_weights(spec: GemmFields, a: NDArray[Any], b: NDArray[Any]) -> Any:
    """How far a @ b may move if each weight is rounded to a's dtype. With MX scales, none is."""
    has_scales = spec.scale_b or spec.weights
    is_mx = spec._formats[1] in MXFP8 or spec.scale_dtype == E8M0.name
    if is_mx or not has_scales or spec._dtypes[0].bits != 16:
        return 0
    limits = finfo(spec._dtypes[0].numpy)
    errors = float(limits.eps) / 2 * np.maximum(np.abs(b), float(limits.smallest_normal))
    return spread_of_sums(a, errors)


def spread_of_sums(a: NDArray[Any], b: NDArray[Any]) -> Any:
    """Bounds a @ b, if one of them holds the largest sizes of independent errors.

    Seven times their standard deviation bounds a long sum.
    """
    return np.minimum(np.abs(a) @ np.abs(b), 3 * np.sqrt(a**2 @ b**2))


def error_of_sums(spec: GemmFields, a: NDArray[Any], b: NDArray[Any]) -> Any:
    """How far a kernel's a @ b may lie from the exact one."""
    return _SUM_ERRORS[_kind_of_sum(spec)] * (np.abs(a) @ np.abs(b)) + _rounding_of_weights(
        spec, a, b
    )


def values_of_weights(b: Any) -> NDArray[Any]:
    return values_of_packed(b) if isinstance(b, PackedWeights) else values_of(b)


def _reduce(spec: GemmFields, reduction: Reduction, terms: Bounded) -> Bounded:
    """Along the last axis."""
    if reduction.operation == "max":
        return Bounded(terms.value.max(-1, initial=-np.inf), terms.error.max(-1, initial=0))
    sizes = np.nan_to_num(np.abs(terms.value), posinf=0).sum(-1)
    rounding = _SUM_ERRORS[spec._epilogue.real.name] * sizes
    with np.errstate(invalid="ignore"):
        return Bounded(terms.value.sum(-1), terms.error.sum(-1) + rounding)


def _kind_of_sum(spec: GemmFields) -> str:
    if spec._converts_to:
        return "mx"
    if spec._dtypes[0] in FP8:
        return f"{spec.precision} fp8"
    return "tf32" if spec.precision == "tf32" else "fp64" if spec._dtypes[0] is FP64 else "fp32"


def _picked(tensor: NDArray[Any], shape: Shape, rows: Rows) -> NDArray[np.float64]:
    whole = np.broadcast_to(tensor, shape)
    return whole[np.unravel_index(rows, shape[:-1])].astype(np.float64)


def as_result(
    values: NDArray[Any], error: NDArray[Any], dtype: DType
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The result and its tolerance. Where there is no error, it must be the rounded value."""
    if dtype is BOOL:  # either is right where 0 is within the error
        return (values != 0) * 1.0, ((error > 0) & (np.abs(values) <= error)) * 1.0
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
