"""A merge on the host in float64, and how close the kernel must come to it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import finfo
from nvrtc_kernels.core.spec import Reference

_ARITHMETIC = 2**-20  # a few roundings in fp32


def merge_reference(
    o1: NDArray[Any], stats1: NDArray[Any], o2: NDArray[Any], stats2: NDArray[Any]
) -> dict[str, Reference]:
    logs = np.array([stats1, stats2], np.float64)
    merged = np.logaddexp(*logs)
    weights = np.exp(logs - np.where(merged == -np.inf, 0, merged))
    weights = (weights.mT if o1.ndim == 3 else weights).reshape(2, -1, 1)
    parts = np.array([o1, o2], np.float64).reshape(2, -1, o1.shape[-1])
    terms = np.where(weights == 0, 0, weights * parts)
    values, limits = terms.sum(axis=0), finfo(o1.dtype)
    allowed = float(limits.eps) * np.maximum(np.abs(values), float(limits.smallest_normal))
    allowed += _ARITHMETIC * np.abs(np.where(weights == 0, 0, parts)).sum(axis=0)
    rows, stats = np.arange(len(values)), merged.ravel()
    return {
        "out": Reference(rows, values, allowed),
        "stats": Reference(rows, stats, np.nan_to_num(_ARITHMETIC * (1 + np.abs(stats)), posinf=0)),
    }
