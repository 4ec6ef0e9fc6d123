"""A merge on the host in float64, and how close the kernel must come to it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import finfo
from nvrtc_kernels.core.spec import Reference

_ARITHMETIC = 2**-20  # a few roundings in fp32
_GRADIENT_ARITHMETIC = 2**-18  # a share has the rounding of its exponent, and a row is summed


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


def merge_backward_reference(
    do: NDArray[Any],
    o1: NDArray[Any],
    stats1: NDArray[Any],
    o2: NDArray[Any],
    stats2: NDArray[Any],
    dstats: NDArray[Any],
) -> dict[str, Reference]:
    def by_row(stats: NDArray[Any]) -> NDArray[np.float64]:
        return (stats.T if do.ndim == 3 else stats).reshape(-1, 1).astype(np.float64)

    def as_stats(column: NDArray[Any]) -> NDArray[np.float64]:
        return (column.reshape(do.shape[:2]).T if do.ndim == 3 else column).ravel()

    logs, limits = np.stack([by_row(stats1), by_row(stats2)]), finfo(do.dtype)
    upstream, *parts = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (do, o1, o2))
    with np.errstate(all="ignore"):
        weights = np.where(logs == -np.inf, 0, np.exp(logs - np.logaddexp(*logs)))
    terms = np.where(weights > 0, np.stack(parts) * upstream, 0)
    sums, size = terms.sum(axis=2, keepdims=True), np.abs(terms).sum(axis=(0, 2))[:, None]
    of_logs = weights * (sums - (weights * sums).sum(axis=0) + by_row(dstats))
    rows, references = np.arange(len(upstream)), {}
    for part, weight, of_log in zip("12", weights, of_logs, strict=True):
        of_o = weight * upstream
        allowed = (float(limits.eps) + _GRADIENT_ARITHMETIC) * np.maximum(
            np.abs(of_o), float(limits.smallest_normal)
        )
        references[f"grad_o{part}"] = Reference(rows, of_o, allowed)
        allowed = _GRADIENT_ARITHMETIC * weight * (size + np.abs(by_row(dstats)))
        references[f"grad_stats{part}"] = Reference(rows, as_stats(of_log), as_stats(allowed))
    return references
