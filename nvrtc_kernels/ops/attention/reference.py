"""Attention on the host in float64, and how close a kernel must come to it."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import BF16, E4M3, FP32, finfo
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate, known_inputs
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.sampling import sample_rows
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.attention.expressions import COORDINATES, NAMES, SCORE, Formulas
from nvrtc_kernels.ops.attention.host_layout import HostLayout
from nvrtc_kernels.ops.quantize.reference import data_of, values_of

Floats = NDArray[np.float64]

_STATS_ABSOLUTE, _STATS_RELATIVE = 2e-3, 1e-3
_MOST_SCORES, _MOST_ROWS = 2**23, 2**14
_LEAST_COLUMNS = 64
_OCTAVE_PLACES = 8
_NO_FORMULAS = Formulas(None, None)


class _Place(NamedTuple):
    """Some queries of one head, down, by all its keys, across. An expression has these names."""

    b: int
    h: int
    i: NDArray[np.int64]
    j: NDArray[np.int64]
    delta: int
    len_q: int
    len_kv: int

    @property
    def distance(self) -> NDArray[np.int64]:
        """From the diagonal."""
        return self.j - self.i - self.delta

    def pick(self, array: NDArray[Any], shape: Shape) -> NDArray[Any]:
        return np.asarray(np.broadcast_to(array, shape)[self.b, self.h, self.i[:, 0]])


def attention_reference(
    out_dtype: np.dtype[Any], q: Any, k: Any, v: Any, **options: Any
) -> dict[str, Reference]:
    """Beside the function's `options`, it takes the parsed `formulas` and a `result_scale`."""
    given = {name: value for name, value in options.items() if value is not None}
    is_mx = isinstance(k, Scaled) and k.block is not None
    dtype = BF16.numpy if is_mx else data_of(q).dtype
    copies = _LEAST_COLUMNS // data_of(v).shape[-1] if data_of(v).itemsize == 1 else 1
    q, k, v = map(values_of, (q, k, v))
    layout = HostLayout(q, k, *map(given.get, ("page_table", "offsets_q", "offsets_kv")))
    batch, heads, _, _ = shape = layout.score_shape
    lens_q = _clamped(given.get("seq_len_q", layout.room_q), layout.room_q)
    lens_kv = _clamped(given.get("seq_len_kv", layout.room_kv), layout.room_kv)
    starts = _clamped(given.get("start_kv", 0), layout.room_kv)

    row_count = prod(q.shape[:-1])
    rows = sample_rows(row_count, _row_budget(shape[3]))
    entries, row_heads, queries, stats_rows = layout.locate(rows)
    values = np.zeros((len(rows), v.shape[-1]))
    stats, plain_error = np.full(len(rows), -np.inf), np.zeros(len(rows))
    matrices = entries * heads + row_heads
    for matrix in np.unique(matrices[entries < batch]).tolist():
        (b, h), own = divmod(matrix, heads), np.flatnonzero(matrices == matrix)
        delta = lens_kv[b] - lens_q[b] if given.get("align") == "bottom_right" else 0
        at = _Place(
            b, h, queries[own, None], np.arange(layout.room_kv[b]), delta, lens_q[b], lens_kv[b]
        )
        visible = _visible(given, at, shape) & (starts[b] <= at.j)
        keys, vals = (layout.keys(x, b, h) for x in (k, v))
        vals[~visible.any(axis=0)] = 0
        with np.errstate(all="ignore"):
            products = q[np.unravel_index(rows[own], q.shape[:-1])].astype(np.float64) @ keys.T
            scores = _scores(given, at, shape, given.get("scale", q.shape[-1] ** -0.5) * products)
            scores[~visible] = -np.inf
            if "sinks" in given:  # one more key, whose value is zero
                sink = float(np.broadcast_to(given["sinks"], shape[:2])[b, h])
                scores = np.hstack([scores, np.where(at.i < at.len_q, sink, -np.inf)])
                vals = np.pad(vals, [(0, 1), (0, 0)])
            weights, stats[own] = _softmax(scores)
            values[own] = weights @ vals
            plain_error[own] = _plain_error(scores, weights, _repeated(vals, copies), dtype)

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


def _visible(given: dict[str, Any], at: _Place, shape: Shape) -> NDArray[np.bool_]:
    left, right = given.get("window", (None, None))
    visible: NDArray[np.bool_] = (at.i < at.len_q) & (at.j < at.len_kv)
    if given.get("causal"):
        visible &= at.distance <= 0
    if left is not None:
        visible &= -at.distance <= left
    if right is not None:
        visible &= at.distance <= right
    if "mask" in given:
        visible &= at.pick(given["mask"], shape)
    if formula := given.get("formulas", _NO_FORMULAS).mask:
        visible &= _value(formula, at._asdict(), given, shape).astype(bool)
    return visible


def _scores(given: dict[str, Any], at: _Place, shape: Shape, scores: Floats) -> Floats:
    if "softcap" in given:
        scores = given["softcap"] * np.tanh(scores / given["softcap"])
    if formula := given.get("formulas", _NO_FORMULAS).score:
        scores[...] = _value(formula, at._asdict() | {"s": scores}, given, shape)
    if "bias" in given:
        scores += at.pick(given["bias"], shape).astype(np.float64)
    if "alibi_slopes" in given:
        slope = float(np.broadcast_to(given["alibi_slopes"], shape[:2])[at.b, at.h])
        scores -= slope * np.abs(at.distance)
    return scores


def _value(
    formula: Formula, names: dict[str, Any], given: dict[str, Any], scores: Shape
) -> NDArray[Any]:
    variables = NAMES | {"s": SCORE}
    known = {variables[name].cpp: Bounded(np.asarray(value)) for name, value in names.items()}
    known |= known_inputs(formula, given.get("inputs", {}), scores, COORDINATES)
    return evaluate(formula.tree, known, FP32).value


def _row_budget(keys: int) -> int:
    return min(_MOST_SCORES // max(keys, 1), _MOST_ROWS)


def _repeated(values: Floats, copies: int) -> Floats:
    """A kernel's rounding errors are a second draw, and the largest of a few columns' can be tiny
    by chance. Copies with random signs give the plain run more of them."""
    signs = np.random.default_rng(0).choice([-1, 1], (copies, len(values), 1))
    return np.hstack([values, *(signs[1:] * values)])


def _plain_error(scores: Floats, weights: Floats, values: Floats, dtype: np.dtype[Any]) -> Floats:
    """Each row's largest error in a run that rounds as any kernel of this dtype must."""
    if dtype.itemsize == 1:
        runs = _fp8_runs(weights)
    else:
        runs = iter([_rounded(_softmax(_rounded(scores, dtype))[0], dtype)])
    errors = [np.nan_to_num(np.abs((run - weights) @ values), nan=0, posinf=0) for run in runs]
    return np.asarray(np.sqrt(np.mean(np.max(errors, axis=2) ** 2, axis=0)))


def _fp8_runs(weights: Floats) -> Iterator[Floats]:
    """Weights are rounded to e4m3's precision, each against the largest of its tile. Only that
    one's place within an octave matters, so each run takes one place. No weight may underflow."""
    top = weights.max(axis=1, keepdims=True, initial=0)
    for place in np.arange(_OCTAVE_PLACES) / _OCTAVE_PLACES:
        unit = top * np.where(weights < top, 2**place, 1)
        fraction, exponent = np.frexp(weights / unit)
        yield np.ldexp(_rounded(fraction, E4M3.numpy), exponent) * unit


def _tolerance(values: Floats, plain_error: Floats, dtypes: list[np.dtype[Any]]) -> Floats:
    limits = max(map(finfo, dtypes), key=lambda each: float(each.eps))
    largest: Floats = np.maximum(np.abs(values).max(axis=1), float(limits.smallest_normal))
    return 2 * plain_error + float(limits.eps) * largest


def _clamped(lengths: Any, room: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.clip(np.ravel(lengths).astype(np.int64), 0, room)


def _softmax(scores: Floats) -> tuple[Floats, Floats]:
    """The weights and the log-sum-exp. A row of -inf has weights of 0."""
    top = scores.max(axis=1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = powers.sum(axis=1, keepdims=True)
    return powers / np.where(total == 0, 1, total), (top + np.log(total))[:, 0]


def _rounded(values: Floats, dtype: np.dtype[Any]) -> Floats:
    return values.astype(dtype).astype(np.float64)
