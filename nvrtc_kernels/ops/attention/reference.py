"""Attention on the host in float64, and how close a kernel must come to it."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from nvrtc_kernels.core.dtypes import BF16, E4M3, finfo
from nvrtc_kernels.core.sampling import sample_rows
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.ops.attention.host_scores import Floats, HostScores, rounded, softmax
from nvrtc_kernels.ops.quantize.reference import data_of, values_of

_STATS_ABSOLUTE, _STATS_RELATIVE = 2e-3, 1e-3
_MOST_SCORES, _MOST_ROWS = 2**23, 2**14
_LEAST_COLUMNS, _FEW_COLUMNS = 64, 8
_OCTAVE_PLACES = 8


def attention_reference(
    out_dtype: np.dtype[Any], q: Any, k: Any, v: Any, **options: Any
) -> dict[str, Reference]:
    """Beside the function's `options`, it takes the parsed `formulas` and a `result_scale`."""
    is_mx = isinstance(k, Scaled) and k.block is not None
    dtype = BF16.numpy if is_mx else data_of(q).dtype
    columns = data_of(v).shape[-1]
    copies = _LEAST_COLUMNS // columns if data_of(v).itemsize == 1 or columns < _FEW_COLUMNS else 1
    q, k, v = map(values_of, (q, k, v))
    host = HostScores(q, k, options)
    given, layout, shape = host.given, host.layout, host.shape
    batch, heads, _, _ = shape

    row_count = prod(q.shape[:-1])
    rows = sample_rows(row_count, _row_budget(shape[3]))
    entries, row_heads, queries, stats_rows = layout.locate(rows)
    values = np.zeros((len(rows), v.shape[-1]))
    stats, plain_error = np.full(len(rows), -np.inf), np.zeros(len(rows))
    matrices = entries * heads + row_heads
    for matrix in np.unique(matrices[entries < batch]).tolist():
        (b, h), own = divmod(matrix, heads), np.flatnonzero(matrices == matrix)
        at = host.place(b, h, queries[own])
        visible, dropout = host.visible(at), host.dropout(at)
        keys, vals = (layout.keys(x, b, h) for x in (k, v))
        vals[~visible.any(axis=0)] = 0
        with np.errstate(all="ignore"):
            products = q[np.unravel_index(rows[own], q.shape[:-1])].astype(np.float64) @ keys.T
            scores = host.scores(at, products)
            scores[~visible] = -np.inf
            if "sinks" in given:  # one more key, whose value is zero
                sink = host.of_head("sinks", at)
                scores = np.hstack([scores, np.where(at.i < at.len_q, sink, -np.inf)])
                vals = np.pad(vals, [(0, 1), (0, 0)])
                dropout = np.pad(np.broadcast_to(dropout, visible.shape), [(0, 0), (0, 1)])
            weights, stats[own] = softmax(scores)
            values[own] = weights * dropout @ vals
            runs = (run * dropout for run in _plain_errors(scores, weights, dtype))
            plain_error[own] = _typical_error(runs, _repeated(vals, copies))

    # Weights are rounded to 16 bits or fewer, so a wider result is no more exact than that.
    working = BF16.numpy if dtype.itemsize == 1 else dtype
    references = {}
    if given.get("return_amax"):
        assert len(rows) == row_count, "amax takes every row"
        top = np.abs(values).max(initial=0)
        allowed = _tolerance(values, plain_error, [working]).max(initial=0)
        references["amax"] = Reference(np.zeros(1, np.int64), np.array([top]), np.array([allowed]))
    if "result_scale" in given:
        per_row = np.broadcast_to(given["result_scale"], (*q.shape[:-1], 1)).astype(np.float64)
        divisors = per_row[np.unravel_index(rows, q.shape[:-1])]
        values, plain_error = values / divisors, plain_error / np.abs(divisors[:, 0])
    if out_dtype.itemsize == 1:
        largest = float(finfo(out_dtype).max)
        values = values.clip(-largest, largest)
    tolerance = np.where(stats == -np.inf, 0, _tolerance(values, plain_error, [working, out_dtype]))
    references["out"] = Reference(rows, values, np.broadcast_to(tolerance[:, None], values.shape))
    if given.get("return_stats"):
        allowed = _STATS_ABSOLUTE + _STATS_RELATIVE * np.abs(stats)
        references["stats"] = Reference(stats_rows, stats, np.nan_to_num(allowed, posinf=0))
    return references


def samples_every_row(rows: int, keys: int) -> bool:
    return rows <= _row_budget(keys)


def _row_budget(keys: int) -> int:
    return min(_MOST_SCORES // max(keys, 1), _MOST_ROWS)


def _repeated(values: Floats, copies: int) -> Floats:
    """A kernel's rounding errors are a second draw, and the largest of a few columns' can be tiny
    by chance. Copies with random signs give the plain run more of them."""
    signs = np.random.default_rng(0).choice([-1, 1], (copies, len(values), 1))
    return np.hstack([values, *(signs[1:] * values)])


def _plain_errors(scores: Floats, weights: Floats, dtype: np.dtype[Any]) -> Iterator[Floats]:
    """Of the weights, in runs that round as any kernel of this dtype must."""
    if dtype.itemsize == 1:
        return (run - weights for run in _fp8_runs(weights))
    return iter([rounded(softmax(rounded(scores, dtype))[0], dtype) - weights])


def _typical_error(runs: Iterator[Floats], values: Floats) -> Floats:
    """Each row's largest error, as a mean over the runs."""
    errors = [np.nan_to_num(np.abs(run @ values), nan=0, posinf=0) for run in runs]
    return np.asarray(np.sqrt(np.mean(np.max(errors, axis=2) ** 2, axis=0)))


def _fp8_runs(weights: Floats) -> Iterator[Floats]:
    """Weights are rounded to e4m3's precision, each against the largest of its tile. Only that
    one's place within an octave matters, so each run takes one place. No weight may underflow."""
    top = weights.max(axis=1, keepdims=True, initial=0)
    for place in np.arange(_OCTAVE_PLACES) / _OCTAVE_PLACES:
        unit = top * np.where(weights < top, 2**place, 1)
        fraction, exponent = np.frexp(weights / unit)
        yield np.ldexp(rounded(fraction, E4M3.numpy), exponent) * unit


def _tolerance(values: Floats, plain_error: Floats, dtypes: list[np.dtype[Any]]) -> Floats:
    limits = max(map(finfo, dtypes), key=lambda each: float(each.eps))
    largest: Floats = np.maximum(np.abs(values).max(axis=1), float(limits.smallest_normal))
    return 2 * plain_error + float(limits.eps) * largest
