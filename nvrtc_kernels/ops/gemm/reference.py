"""GEMM on the host in float64, and how close a kernel must come to it."""

from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.sampling import rows_by_matrix, sample_rows
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.ops.quantize.reference import values_of

# Of |a| @ |b|: four times what cuBLAS needs on normal data, and for MXFP8 on the same values
# in bf16. Its uneven scales leave fewer terms that count, and cuBLAS too exceeds 2^-19 there.
_SUM_ERRORS = {"fp32": 2.0**-19, "mx": 2.0**-17, "accurate fp8": 2.0**-10, "fast fp8": 2.0**-9}

_MOST_MULTIPLIES = 2**33
_MOST_VALUES = 2**22


def gemm_reference(
    out_dtype: np.dtype[Any],
    exact: bool,
    sums: str,
    a: Any,
    b: Any,
    c: NDArray[Any] | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Reference:
    a, b = values_of(a), values_of(b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    budget = min(_MOST_MULTIPLIES // max(n * k, 1), _MOST_VALUES // max(n, 1))
    rows = sample_rows(prod(batch) * m, budget)
    a, b = np.broadcast_to(a, (*batch, m, k)), np.broadcast_to(b, (*batch, k, n))

    values, magnitudes = np.zeros((2, len(rows), n))
    for matrix, own in rows_by_matrix(rows, m):
        index = np.unravel_index(matrix, batch)
        left = alpha * a[index][rows[own] % m].astype(np.float64)
        right = b[index].astype(np.float64)
        values[own] = left @ right
        magnitudes[own] = 0 if exact else np.abs(left) @ np.abs(right)
    if c is not None and beta != 0:
        picked = np.broadcast_to(c, (*batch, m, n))[np.unravel_index(rows, (*batch, m))]
        values += beta * picked.astype(np.float64)
        magnitudes += np.abs(beta * picked.astype(np.float64))

    with np.errstate(over="ignore"):
        rounded = values.astype(out_dtype).astype(np.float64)
    if exact:
        return Reference(rows, rounded, np.zeros_like(values))
    limits = ml_dtypes.finfo(out_dtype)
    # Below the smallest normal number, the spacing of a float stops shrinking.
    spacing = float(limits.eps) * np.maximum(np.abs(values), float(limits.smallest_normal))
    return Reference(rows, values, spacing + _SUM_ERRORS[sums] * magnitudes)
