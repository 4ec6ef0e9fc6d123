"""Attention's gradients on the host in float64, and how close a kernel must come to them.

In each row, a kernel may be off by three times as much as a plain run in the same dtype, plus eps
times the row's largest term. A `score` is differentiated numerically, so that this shares nothing
with the kernels' derivatives.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP32, FP64, finfo
from nvrtc_kernels.core.expressions.evaluate import evaluate
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.expressions.tree import Applied, Element, Expression, apply, walk
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.sampling import sample_rows
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.ops.attention.expressions import SCORE
from nvrtc_kernels.ops.attention.host_layout import Indices
from nvrtc_kernels.ops.attention.host_scores import Floats, HostScores, Place, rounded

_MOST_SCORES = 2**23  # for the sampled rows of one gradient, or for one block of any other
_PLAIN_ERRORS = 3
_NUDGE = 1e-6
_HUGE_LSE = 2**14
_LEAST_WEIGHT = 2.0**-125  # a GPU's exponential gives 0 for a result that would be subnormal
# Sums stack four things: the exact value, a plain run's, that run's variance, and the largest term.
_JOINS = np.add, np.add, np.add, np.maximum


class _Block(NamedTuple):
    """The first three each stack the exact values, a plain run's, and the terms' sizes."""

    weights: Floats  # after dropout
    ds: Floats  # by the final score
    of_products: Floats  # by q . k
    capped: Floats


def backward_reference(
    wanted: Mapping[str, str], arguments: dict[str, Any]
) -> dict[str, Reference]:
    """`wanted` has the array that each name means. `arguments` are a call's, and its `formulas`."""
    host = _Gradients(arguments)
    with np.errstate(all="ignore"):
        return {gradient_name(name): host.of(array) for name, array in wanted.items()}


class _Gradients(HostScores):
    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments["q"], arguments["k"], arguments)
        self._dtype = arguments["q"].dtype

    def of(self, name: str) -> Reference:
        inputs = {argument_name(key): x for key, x in self.given.get("inputs", {}).items()}
        x, (_, heads, seq_q, seq_kv) = (self.given | inputs)[name], self.shape
        if name in ("q", "k", "v"):
            terms = seq_kv if name == "q" else seq_q * heads // max(x.shape[1], 1)
            rows = sample_rows(prod(x.shape[:-1]), _MOST_SCORES // max(terms, 1))
            sums = self._of_queries(rows) if name == "q" else self._of_keys(name, rows)
            return self._judged(rows, sums, x.dtype)
        sums, rows = np.zeros((4, x.size)), np.arange(prod(x.shape[:-1]))
        for places, (exact, plain, size) in self._terms(name, np.arange(x.size).reshape(x.shape)):
            places = np.broadcast_to(places, exact.shape)
            parts = exact, plain, (plain - exact) ** 2, size
            for total, own, join in zip(sums, parts, _JOINS, strict=True):
                join.at(total, places[places >= 0], own[places >= 0])
        return self._judged(rows, sums.reshape(4, len(rows), x.shape[-1] if x.ndim else 1), x.dtype)

    def _judged(self, rows: Indices, sums: Floats, dtype: np.dtype[Any]) -> Reference:
        exact, plain, variance, terms = sums
        # A plain run's errors may cancel by chance, so take at least the size that is typical.
        error = np.maximum(np.abs(rounded(plain, dtype) - exact), np.sqrt(variance))
        error = np.nan_to_num(error, nan=0, posinf=0)
        limits = max(map(finfo, (self._dtype, dtype)), key=lambda each: float(each.eps))
        largest = np.maximum(np.abs(exact), terms).max(axis=1, initial=0)
        largest = np.where(largest > 0, np.maximum(largest, float(limits.smallest_normal)), 0)
        allowed = _PLAIN_ERRORS * error.max(axis=1, initial=0) + float(limits.eps) * largest
        return Reference(rows, exact, np.broadcast_to(allowed[:, None], exact.shape))

    def _of_queries(self, rows: Indices) -> Floats:
        sums = np.zeros((4, len(rows), self.given["q"].shape[-1]))
        entries, heads, queries, _ = self.layout.locate(rows)
        for b, h, own in self._by_head(entries, heads):
            block = self._block(self.place(b, h, queries[own]))
            sums[:, own] = _times(block.of_products, self.layout.keys(self.given["k"], b, h))
        return sums

    def _of_keys(self, name: str, rows: Indices) -> Floats:
        x = self.given[name]
        sums, sharers = np.zeros((4, len(rows), x.shape[-1])), self.shape[1] // max(x.shape[1], 1)
        entries, heads, keys = self.layout.locate_keys(rows, x)
        for b, head, own in self._by_head(entries, heads):
            for h in range(head * sharers, (head + 1) * sharers):
                block = self._block(self.place(b, h, np.arange(self.layout.room_q[b]), keys[own]))
                factors, other = (block.of_products, "q") if name == "k" else (block.weights, "do")
                part = _times(factors.swapaxes(1, 2), self.layout.queries(self.given[other], b, h))
                for total, more, join in zip(sums, part, _JOINS, strict=True):
                    total[own] = join(total[own], more)
        return sums

    def _by_head(self, entries: Indices, heads: Indices) -> Iterator[tuple[int, int, Indices]]:
        for b, h in sorted({*zip(entries.tolist(), heads.tolist(), strict=True)}):
            if b < self.shape[0]:
                yield b, h, np.flatnonzero((entries == b) & (heads == h))

    def _terms(self, name: str, places: Indices) -> Iterator[tuple[Any, Floats]]:
        """Terms of a tensor's gradient, each with the element that it adds to, or else -1."""
        for b, h in np.ndindex(self.shape[:2]):
            queries = np.arange(int(self.layout.room_q[b]))
            blocks = 1 + len(queries) * self.layout.room_kv[b] // _MOST_SCORES
            for at in (self.place(b, h, own) for own in np.array_split(queries, blocks)):
                if name == "sinks":
                    yield np.broadcast_to(places, self.shape[:2])[b, h], self._of_sink(at)
                elif name == "alibi_slopes":
                    terms = _scaled(self._block(at).ds, -np.abs(at.distance))
                    yield np.broadcast_to(places, self.shape[:2])[b, h], terms
                elif name == "bias":
                    yield np.broadcast_to(places, self.shape)[b, h][at.i, at.j], self._block(at).ds
                else:
                    yield from self._of_input(name, places, at)

    def _of_input(self, name: str, places: Indices, at: Place) -> Iterator[tuple[Any, Floats]]:
        if not (formula := self.formulas.score):
            return
        block = self._block(at)
        uses = {x.param: x for x in formula.uses if argument_name(x.name) == name}
        known = self.known(formula, at, block.capped)
        for node in {x for x in walk(formula.tree) if isinstance(x, Element) and x.param in uses}:
            use = uses[node.param]
            # Read as the tensor is, a table of its places gives each one's, and 0 outside it.
            table = replace(formula, uses=(use,))
            numbered = self.known(table, at, inputs={use.name: places + 1.0})[use.param]
            found = evaluate(node, known | {use.param: numbered}, FP64).value.astype(np.int64) - 1
            yield found, _scaled(block.ds, _slope(formula.tree, node, known))

    def _of_sink(self, at: Place) -> Floats:
        stats, delta, plain_delta, size = self._row_stats(at)
        weight = np.where(stats > -np.inf, np.exp(self.of_head("sinks", at) - stats), 0)
        return np.stack([-weight * delta, -self._plain(weight) * plain_delta, weight * size])

    def _plain(self, values: Floats) -> Floats:
        return rounded(values, self._dtype)

    def _rows(self, x: NDArray[Any], at: Place) -> Floats:
        return self.layout.queries(x, at.b, at.h)[at.i[:, 0]]

    def _row_stats(self, at: Place) -> Floats:
        """The LSE; then rowsum(dO * O) - dstats, exact and plain, and its size."""
        given, is_varlen = self.given["stats"], "offsets_q" in self.given
        stats, dstats = (
            self._rows(x.T[..., None] if is_varlen else x.reshape(*x.shape[:3], 1), at)
            for x in (given, self.given.get("dstats", np.zeros_like(given)))
        )
        stats = np.where(at.i < at.len_q, stats, -np.inf)
        do, o = (self._rows(self.given[name], at) for name in ("do", "o"))
        deltas = [
            x.sum(axis=1, keepdims=True) - dstats
            for x in (do * o, self._plain(do) * self._plain(o))
        ]
        size = np.maximum(np.abs(do * o).max(axis=1, keepdims=True), np.abs(deltas[0]))
        return np.stack([stats, *np.where(stats > -np.inf, [*deltas, size], 0)])

    def _block(self, at: Place) -> _Block:
        q, do = (self._rows(self.given[name], at) for name in ("q", "do"))
        k, v = (self.layout.keys(self.given[name], at.b, at.h)[at.j] for name in "kv")
        stats, delta, plain_delta, size = self._row_stats(at)
        products, dp, dropout, plain = q @ k.T, do @ v.T, self.dropout(at), self._plain
        scores, capped = self.scores(at, products), self.capped(products)
        live = self.visible(at) & (stats > -np.inf) & (scores > -np.inf)
        scores = np.where(np.abs(stats) > _HUGE_LSE, rounded(scores, FP32.numpy), scores)
        exact = np.exp(scores - stats) / self._lost_sums(at, stats, q)

        # A plain run rounds S, P, dP and dS. It takes its own LSE, so P cannot move far.
        moves = np.where(live & (np.abs(stats) < _HUGE_LSE), plain(scores) - scores, 0)
        weights = plain(exact * np.exp(np.nan_to_num(moves, posinf=0, neginf=0).clip(-1, 1)))
        weights[exact < _LEAST_WEIGHT] = 0
        plain_ds = plain(weights * (dropout * plain(plain(do) @ v.T) - plain_delta))
        ds = (
            exact * (dropout * dp - delta),
            plain_ds,
            exact * np.maximum(np.abs(dropout * dp), size),
        )

        slope = np.full_like(scores, self.scale)
        if cap := self.given.get("softcap"):
            slope *= 1 - (capped / cap) ** 2
        if formula := self.formulas.score:
            slope *= _slope(formula.tree, SCORE, self.known(formula, at, capped))
        of_scores = np.where(live, ds, 0)
        dropped = np.where(live, [exact * dropout, weights * dropout, exact * dropout], 0)
        return _Block(dropped, of_scores, _scaled(of_scores, slope), capped)

    def _lost_sums(self, at: Place, stats: Floats, q: Floats) -> Floats:
        """A huge LSE has lost the row's sum to rounding. P must still not add up to more than 1."""
        sums = np.ones_like(stats)
        huge = (np.abs(stats[:, 0]) > _HUGE_LSE) & np.isfinite(stats[:, 0])
        if huge.any():
            whole = self.place(at.b, at.h, at.i[huge, 0])
            scores = self.scores(whole, q[huge] @ self.layout.keys(self.given["k"], at.b, at.h).T)
            powers = np.exp(rounded(scores, FP32.numpy) - stats[huge])
            sums[huge, 0] = np.where(self.visible(whole), powers, 0).sum(axis=1).clip(1)
        return sums


def _scaled(stack: Floats, factors: Any) -> Floats:
    products = np.where(stack == 0, 0, stack * factors)
    products[2] = np.abs(products[2])
    return products


def _times(stack: Floats, matrix: Floats) -> Floats:
    """The sums of a matrix product. Rows that nothing uses may hold NaN."""
    exact, plain, sizes = stack
    matrix = np.where(sizes.any(axis=0)[:, None], matrix, 0)
    largest = (sizes * np.abs(matrix).max(axis=1)).max(axis=1, initial=0, keepdims=True)
    variance = (plain - exact) ** 2 @ matrix**2
    return np.stack(np.broadcast_arrays(exact @ matrix, plain @ matrix, variance, largest))


def _slope(tree: Expression, leaf: Expression, known: Mapping[str, Any]) -> Floats:
    def moved(node: Expression, by: float) -> Expression:
        if node == leaf:
            return apply("+", node, by)
        if isinstance(node, Applied):
            return replace(node, operands=tuple(moved(each, by) for each in node.operands))
        return node

    above, below = (evaluate(moved(tree, by), known, FP64).value for by in (_NUDGE, -_NUDGE))
    return np.asarray((above - below) / (2 * _NUDGE))
