"""The scores, masks and dropout of one head in float64, which both references start from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP32
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate, known_inputs
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.ops.attention.expressions import COORDINATES, NAMES, SCORE, Formulas
from nvrtc_kernels.ops.attention.host_dropout import kept
from nvrtc_kernels.ops.attention.host_layout import HostLayout, Indices

Floats = NDArray[np.float64]


class Place(NamedTuple):
    """Some queries of one head, down, by some keys, across. An expression has these names."""

    b: int
    h: int
    i: Indices
    j: Indices
    delta: int
    len_q: int
    len_kv: int

    @property
    def distance(self) -> Indices:
        """From the diagonal."""
        return self.j - self.i - self.delta


class HostScores:
    """Beside the function's options, `options` has the parsed `formulas`."""

    def __init__(self, q: NDArray[Any], k: NDArray[Any], options: dict[str, Any]) -> None:
        self.given = given = {name: value for name, value in options.items() if value is not None}
        self.layout = layout = HostLayout(
            q, k, *map(given.get, ("page_table", "offsets_q", "offsets_kv"))
        )
        self.shape, self.scale = layout.score_shape, given.get("scale", q.shape[-1] ** -0.5)
        self.formulas: Formulas = given.get("formulas", Formulas(None, None))
        self._lens_q = _clamped(given.get("seq_len_q", layout.room_q), layout.room_q)
        self._lens_kv = _clamped(given.get("seq_len_kv", layout.room_kv), layout.room_kv)
        self._starts = _clamped(given.get("start_kv", 0), layout.room_kv)

    def place(self, b: int, h: int, queries: Indices, keys: Indices | None = None) -> Place:
        """By default, with all the keys that there is room for."""
        len_q, len_kv = self._lens_q[b], self._lens_kv[b]
        delta = len_kv - len_q if self.given.get("align") == "bottom_right" else 0
        keys = np.arange(self.layout.room_kv[b]) if keys is None else keys
        return Place(b, h, queries[:, None], keys, delta, len_q, len_kv)

    def visible(self, at: Place) -> NDArray[np.bool_]:
        left, right = self.given.get("window", (None, None))
        visible: NDArray[np.bool_] = (at.i < at.len_q) & (at.j < at.len_kv)
        visible &= self._starts[at.b] <= at.j
        if self.given.get("causal"):
            visible &= at.distance <= 0
        if left is not None:
            visible &= -at.distance <= left
        if right is not None:
            visible &= at.distance <= right
        if "mask" in self.given:
            visible &= self._pick("mask", at)
        if formula := self.formulas.mask:
            visible &= evaluate(formula.tree, self.known(formula, at), FP32).value.astype(bool)
        return visible

    def capped(self, products: Floats) -> Floats:
        """What `score` takes as s."""
        cap, scores = self.given.get("softcap"), self.scale * products
        capped: Floats = cap * np.tanh(scores / cap) if cap else scores
        return capped

    def scores(self, at: Place, products: Floats) -> Floats:
        scores = self.capped(products)
        if formula := self.formulas.score:
            scores[...] = evaluate(formula.tree, self.known(formula, at, scores), FP32).value
        if "bias" in self.given:
            scores += self._pick("bias", at).astype(np.float64)
        if "alibi_slopes" in self.given:
            scores -= self.of_head("alibi_slopes", at) * np.abs(at.distance)
        return scores

    def dropout(self, at: Place) -> Floats | float:
        """What each weight is multiplied by."""
        if not (share := self.given.get("dropout")):
            return 1.0
        factors: Floats = kept(self.given["seed"], share, at.b, at.h, at.i, at.j) / (1 - share)
        return factors

    def of_head(self, name: str, at: Place) -> float:
        return float(np.broadcast_to(self.given[name], self.shape[:2])[at.b, at.h])

    def known(
        self, formula: Formula, at: Place, s: Floats | None = None, inputs: Any = None
    ) -> dict[str, Bounded]:
        """As `evaluate` takes them. `inputs` may stand in for the call's."""
        known = {NAMES[name].cpp: Bounded(np.asarray(x)) for name, x in at._asdict().items()}
        known |= known_inputs(
            formula, inputs or self.given.get("inputs", {}), self.shape, COORDINATES
        )
        return known if s is None else known | {SCORE.cpp: Bounded(s)}

    def _pick(self, name: str, at: Place) -> NDArray[Any]:
        return np.asarray(np.broadcast_to(self.given[name], self.shape)[at.b, at.h][at.i, at.j])


def softmax(scores: Floats) -> tuple[Floats, Floats]:
    """The weights and the log-sum-exp. A row of -inf has weights of 0."""
    top = scores.max(axis=1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = powers.sum(axis=1, keepdims=True)
    return powers / np.where(total == 0, 1, total), (top + np.log(total))[:, 0]


def _clamped(lengths: Any, room: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.clip(np.ravel(lengths).astype(np.int64), 0, room)


def rounded(values: Floats, dtype: np.dtype[Any]) -> Floats:
    return values.astype(dtype).astype(np.float64)
