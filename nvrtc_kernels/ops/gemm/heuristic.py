"""Picks a GEMM's kernel and its split of K, by the cost model."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.memo import Memo
from nvrtc_kernels.core.symbols import computed
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm.cost import EveryCardModel, Model
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.problem import ProblemShape

_MOST_SHAPES = 4096


class Choice(NamedTuple):
    kernel: GemmKernel
    splits: int


class Heuristic:
    """Chooses among these kernels. It also chooses the splits, if those are unset."""

    def __init__(self, kernels: Sequence[GemmKernel], target: Target, splits: int | None) -> None:
        self.kernels, self._model, self._splits = kernels, Model(kernels, target), splits
        self._target, self._chosen = target, Memo[tuple[int, int]](_MOST_SHAPES)

    def fastest(self, shape: ProblemShape) -> Choice:
        index, splits = computed(self._fastest, *shape)
        return Choice(self.kernels[index], splits)

    def rank(self, shape: ProblemShape) -> list[Choice]:
        """Every kernel with every split that the model tries, the fastest first."""
        times, splits = self._model.times(ProblemShape(*_rounded(*shape)), self._splits)
        count, order = len(self.kernels), times.argsort(None, "stable").tolist()
        ranked = dict.fromkeys((i % count, int(splits.flat[i])) for i in order)
        return [Choice(self.kernels[index], each) for index, each in ranked]

    def on_any_card(self, shape: ProblemShape) -> list[Choice]:
        """All that `fastest` can give on a card of this architecture."""
        times, splits = self._every_card.times(ProblemShape(*_rounded(*shape)), self._splits)
        *cards, _, count = times.shape
        row, index = np.divmod(times.reshape(*cards, -1).argmin(-1), count)
        splits = np.broadcast_to(splits, times.shape)[(*np.indices(cards), row, index)]
        found = sorted(set(zip(index.flat, splits.flat, strict=True)))
        return [Choice(self.kernels[index], int(each)) for index, each in found]

    @cached_property
    def _every_card(self) -> Model:
        return EveryCardModel(self.kernels, self._target)

    def _fastest(self, *sizes: int) -> tuple[int, int]:
        if chosen := self._chosen.get(shape := _rounded(*sizes)):
            return chosen
        times, splits = self._model.times(ProblemShape(*shape), self._splits)
        best = int(times.argmin())
        return self._chosen.add(shape, (best % len(self.kernels), int(splits.flat[best])))


def _rounded(m: int, n: int, k: int, batch: int) -> tuple[int, int, int, int]:
    """Counts of rows that are this close fill the same tiles, so they share one choice."""
    unit = 1 if m <= 8 else 8 if m <= 256 else 16 if m <= 1024 else 32 if m <= 4096 else 64
    return round_up(m or 1, unit), n or 1, k or 1, batch or 1
