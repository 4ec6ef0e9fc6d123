"""Attention on the host in float64, and how close a kernel must come to it."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.sampling import rows_by_matrix, sample_rows
from nvrtc_kernels.core.spec import Reference

Floats = NDArray[np.float64]

_STATS_ABSOLUTE, _STATS_RELATIVE = 2e-3, 1e-3
_MOST_SCORES, _MOST_ROWS = 2**23, 2**14


def attention_reference(
    out_dtype: np.dtype[Any],
    causal: bool,
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    scale: float | None = None,
    align: str | None = None,
    window: tuple[int | None, int | None] | None = None,
    seq_len_q: NDArray[Any] | None = None,
    seq_len_kv: NDArray[Any] | None = None,
    start_kv: NDArray[Any] | None = None,
    bias: NDArray[Any] | None = None,
    return_stats: bool = False,
) -> dict[str, Reference]:
    (batch, heads, seq_q, head_dim), seq_kv = q.shape, k.shape[2]
    scale = head_dim**-0.5 if scale is None else scale
    left, right = window or (None, None)
    lens_q = _clamped(seq_len_q, batch, seq_q, absent=seq_q)
    lens_kv = _clamped(seq_len_kv, batch, seq_kv, absent=seq_kv)
    starts = _clamped(start_kv, batch, seq_kv, absent=0)

    rows = sample_rows(batch * heads * seq_q, min(_MOST_SCORES // max(seq_kv, 1), _MOST_ROWS))
    values, plain = np.zeros((2, len(rows), v.shape[3]))
    stats = np.full(len(rows), -np.inf)
    for head, own in rows_by_matrix(rows, seq_q):
        b, h = divmod(head, heads)
        i, j = rows[own, None] % seq_q, np.arange(seq_kv)
        distance = j - i - (lens_kv[b] - lens_q[b] if align == "bottom_right" else 0)
        visible = (i < lens_q[b]) & (starts[b] <= j) & (j < lens_kv[b])
        visible &= (distance <= 0) if causal else True
        visible &= True if left is None else -distance <= left
        visible &= True if right is None else distance <= right

        keys, vals = (x[b, h // (heads // x.shape[1])].astype(np.float64) for x in (k, v))
        vals[~visible.any(axis=0)] = 0
        with np.errstate(all="ignore"):
            scores = scale * (q[b, h, i[:, 0]].astype(np.float64) @ keys.T)
            if bias is not None:
                whole = np.broadcast_to(bias, (batch, heads, seq_q, seq_kv))
                scores += whole[b, h, i[:, 0]].astype(np.float64)
            scores[~visible] = -np.inf
            weights, stats[own] = _softmax(scores)
            values[own] = weights @ vals
            plain[own] = _rounded(_softmax(_rounded(scores, q.dtype))[0], q.dtype) @ vals

    # Weights are rounded to the operands' dtype, so a wider result is no more exact than that.
    limits = max(map(ml_dtypes.finfo, (q.dtype, out_dtype)), key=lambda each: float(each.eps))
    largest = np.maximum(np.abs(values).max(axis=1), float(limits.smallest_normal))
    plain_error = np.nan_to_num(np.abs(plain - values), nan=0, posinf=0).max(axis=1)
    tolerance = np.where(stats == -np.inf, 0, 2 * plain_error + float(limits.eps) * largest)
    references = {"out": Reference(rows, values, np.broadcast_to(tolerance[:, None], values.shape))}
    if return_stats:
        allowed = _STATS_ABSOLUTE + _STATS_RELATIVE * np.abs(stats)
        references["stats"] = Reference(rows, stats, np.nan_to_num(allowed, posinf=0))
    return references


def _clamped(given: NDArray[Any] | None, batch: int, most: int, absent: int) -> NDArray[np.int64]:
    lengths = np.asarray(absent if given is None else given, np.int64)
    return np.broadcast_to(lengths.ravel().clip(0, most), batch)


def _softmax(scores: Floats) -> tuple[Floats, Floats]:
    """The weights and the log-sum-exp. A row of -inf has weights of 0."""
    top = scores.max(axis=1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = powers.sum(axis=1, keepdims=True)
    return powers / np.where(total == 0, 1, total), (top + np.log(total))[:, 0]


def _rounded(values: Floats, dtype: np.dtype[Any]) -> Floats:
    return values.astype(dtype).astype(np.float64)
