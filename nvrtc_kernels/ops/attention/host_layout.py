"""Where each sequence lies in host operands that may be paged or varlen."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class HostLayout:
    def __init__(
        self,
        q: NDArray[Any],
        k: NDArray[Any],
        page_table: NDArray[Any] | None,
        offsets_q: NDArray[Any] | None,
        offsets_kv: NDArray[Any] | None,
    ) -> None:
        self._table, self._rows = page_table, q.shape[:-1]
        self._starts_q = self._starts_kv = None
        batch, seq_q, seq_kv = len(q), q.shape[2], k.shape[2]
        if offsets_q is not None:
            batch, seq_q = len(offsets_q) - 1, len(q)
            self._starts_q = _starts(offsets_q, seq_q)
        if page_table is not None:
            seq_kv = page_table.shape[1] * k.shape[2] * (len(k) > 0)
        elif offsets_q is not None:
            seq_kv = len(k)
            self._starts_kv = _starts(offsets_q if offsets_kv is None else offsets_kv, seq_kv)
        self.score_shape = batch, q.shape[1], seq_q, seq_kv
        self.room_q, self.room_kv = (
            np.full(batch, whole) if starts is None else np.diff(starts)
            for starts, whole in ((self._starts_q, seq_q), (self._starts_kv, seq_kv))
        )

    def locate(self, rows: Indices) -> tuple[Indices, Indices, Indices, Indices]:
        """Each row's b, h and i, and its place in stats. Outside the offsets, b is B."""
        b, h, i = _locate(rows, self._rows, self._starts_q)
        if self._starts_q is None:
            return b, h, i, rows
        tokens, heads = self._rows
        return b, h, i, h * tokens + rows // max(heads, 1)

    def locate_keys(self, rows: Indices, x: NDArray[Any]) -> tuple[Indices, Indices, Indices]:
        """The same for rows of an unpaged k or v, with their own heads."""
        return _locate(rows, x.shape[:-1], self._starts_kv)

    def queries(self, x: NDArray[Any], b: int, h: int) -> NDArray[np.float64]:
        """All the rows of q, or of a tensor like it, that head h of entry b has room for."""
        if self._starts_q is None:
            return np.array(x[b, h], np.float64)
        return x[self._starts_q[b] : self._starts_q[b + 1], h].astype(np.float64)

    def keys(self, x: NDArray[Any], b: int, h: int) -> NDArray[np.float64]:
        """All of k or v that query head h of entry b has room for."""
        head = h // (self.score_shape[1] // x.shape[1])
        if self._table is not None:
            pages = self._table[b, : self.room_kv[b] // x.shape[2]]
            exists = (pages >= 0) & (pages < len(x))
            found = x[pages * exists, head].astype(np.float64)
            return np.where(exists[:, None, None], found, 0).reshape(-1, x.shape[3])
        if self._starts_kv is not None:
            return x[self._starts_kv[b] : self._starts_kv[b + 1], head].astype(np.float64)
        return np.array(x[b, head], np.float64)


def _locate(
    rows: Indices, shape: tuple[int, ...], starts: Indices | None
) -> tuple[Indices, Indices, Indices]:
    places = np.unravel_index(rows, np.maximum(shape, 1))
    if starts is None:
        return places[0], places[1], places[2]
    token, h = places
    b = (np.searchsorted(starts, token, side="right") - 1) % len(starts)
    return b, h, token - starts[b]


def _starts(offsets: NDArray[Any], tokens: int) -> Indices:
    return np.maximum.accumulate(offsets.clip(0, tokens), dtype=np.int64)
