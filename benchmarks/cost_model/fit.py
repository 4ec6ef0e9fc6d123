"""Fits the GEMM cost model's constants to the timings beside this file, or reports its regret.

Regret is how much longer the model's choice, among the launches timed, took than the best of them.
A third of the shapes are held out, and so are those that `bench` lists. Fitting needs SciPy.
"""

import argparse
import csv
import gzip
import zlib
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from cases import CARDS, Case, columns_of

from nvrtc_kernels.ops.gemm.cost import FITTED, Constants, Floats, Model
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.problem import ProblemShape

_TIE = 0.015  # predictions this close count as a toss-up, which makes regret smooth
_CONTENDER = 0.25  # a launch this much slower than the best counts a third as much
_WEIGHT_OF_ERRORS = 0.5  # beside regret. It holds the constants to their meaning.


class Timings:
    """One card's, with an element for each launch. A case's launches lie together."""

    def __init__(self, card: str, cases: dict[Case, dict[tuple[int, ...], float]]) -> None:
        kernels, numbers = [], []
        for case, launches in cases.items():
            kernels += [_kernels(case, card)[launch[:-1]] for launch in launches]
            numbers += [(*case[1:], launch[-1], time) for launch, time in launches.items()]
        *sizes, self._splits, microseconds = np.array(numbers).T.copy()
        self._model, self._shape = Model(kernels, CARDS[card]), ProblemShape(*sizes)
        self._counts = [len(launches) for launches in cases.values()]
        self._starts = np.cumsum([0, *self._counts[:-1]])
        self.untimed = sum(_choice(case, card) not in cases[case] for case in cases)
        self._measured = np.log(microseconds)
        self._regret = self._over_least(self._measured)

    def regrets(self, fit: Constants) -> Floats:
        is_chosen = self._over_least(self._predicted(fit)) == 0
        return np.maximum.reduceat(self._regret * is_chosen, self._starts)

    def losses(self, fit: Constants) -> Floats:
        predicted = self._predicted(fit)
        regret = self._mean(self._regret, np.exp(-self._over_least(predicted) / _TIE))
        error = self._mean((predicted - self._measured) ** 2, np.exp(-self._regret / _CONTENDER))
        return regret + _WEIGHT_OF_ERRORS * error

    def _predicted(self, fit: Constants) -> Floats:
        return np.log(self._model.times(self._shape, self._splits, fit)[0])

    def _over_least(self, values: Floats) -> Floats:
        return values - np.repeat(np.minimum.reduceat(values, self._starts), self._counts)

    def _mean(self, values: Floats, weights: Floats) -> Floats:
        return np.divide(*np.add.reduceat([values * weights, weights], self._starts, axis=1))


@cache
def _kernels(case: Case, card: str) -> dict[tuple[int, ...], GemmKernel]:
    return {columns_of(x): x for x in reversed(case.heuristic(CARDS[card]).kernels)}


def _choice(case: Case, card: str) -> tuple[int, ...]:
    kernel, splits = case.heuristic(CARDS[card]).fastest(case.spec._typical_shape)
    return *columns_of(kernel), splits


def read() -> dict[tuple[str, str], list[Timings]]:
    """By card and part. A model takes grouped GEMMs or dense ones, so each part has two."""
    found: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for path in sorted(Path(__file__).parent.glob("*.csv.gz")):
        with gzip.open(path, "rt", newline="") as file:
            _, *rows = csv.reader(file)
        for kind, listed, *numbers, time in rows:
            case, launch = Case(kind, *map(int, numbers[:4])), tuple(map(int, numbers[4:]))
            part = "fitted" if zlib.crc32(repr(tuple(case)).encode()) % 3 else "held out"
            key = path.name.partition(".")[0], "listed" if int(listed) else part
            if launch[:-1] in _kernels(case, key[0]):
                found[key][kind == "grouped"][case][launch] = float(time)
    return {key: [Timings(key[0], x) for x in found[key].values()] for key in sorted(found)}


def fitted(timings: list[Timings]) -> Constants:
    from scipy.optimize import minimize

    def loss(logs: Floats) -> float:
        return 100 * np.concatenate([x.losses(Constants(*np.exp(logs))) for x in timings]).mean()

    best = minimize(loss, np.log(FITTED), method="L-BFGS-B", options={"eps": 1e-5})
    return Constants(*(float(f"{each:.3g}") for each in np.exp(best.x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", action="store_true", help="on the constants in cost.py")
    only_report, parts = parser.parse_args().report, read()
    if not only_report:
        print(fitted([x for (_, part), each in parts.items() if part == "fitted" for x in each]))
        return
    print("| card | shapes | count | mean regret | 95th percentile | worst | choice not timed |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for (card, part), timings in parts.items():
        logs = np.concatenate([each.regrets(FITTED) for each in timings])
        figures = (f"{np.expm1(x):.1%}" for x in (logs.mean(), np.quantile(logs, 0.95), logs.max()))
        untimed = sum(each.untimed for each in timings)
        print(f"| {card.upper()} | {part} | {logs.size} | {' | '.join(figures)} | {untimed} |")


if __name__ == "__main__":
    main()
