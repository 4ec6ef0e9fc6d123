"""Judges a result against its reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.spec import Reference

_WORST_SHOWN = 5


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    got: float
    expected: float
    tolerance: float


@dataclass(frozen=True)
class Comparison:
    """How one result fared."""

    name: str
    compared: int
    wrong: int
    largest_error: float  # as a share of its element's tolerance
    worst: tuple[Mismatch, ...]
    wrong_region: tuple[tuple[int, int], ...]  # the first and last wrong index along each axis
    stray_nans: int  # in the rows that were not sampled
    guards_intact: bool

    @property
    def passed(self) -> bool:
        return self.guards_intact and not self.wrong and not self.stray_nans

    def faults(self) -> list[str]:
        lines = []
        if self.wrong:
            region = ", ".join(f"{first}..{last}" for first, last in self.wrong_region)
            lines.append(
                f"{self.wrong:,} of {self.compared:,} elements are wrong, "
                f"all within {self.name}[{region}]. The worst:"
            )
            lines += [
                f"  {self.name}{list(each.index)} is {each.got:.9g}, "
                f"not {each.expected:.9g} +/- {each.tolerance:.3g}"
                for each in self.worst
            ]
        if self.stray_nans:
            lines.append(f"{self.stray_nans:,} more elements of {self.name} are NaN or unwritten.")
        if not self.guards_intact:
            lines.append(f"Bytes just outside {self.name} were overwritten.")
        return lines


def compare(
    name: str, result: NDArray[Any], reference: Reference, guards_intact: bool = True
) -> Comparison:
    if result.size == 0:
        return Comparison(name, 0, 0, 0.0, (), (), 0, guards_intact)
    result = np.atleast_1d(result)
    by_element = reference.values.ndim == 1
    matrix = result[..., None] if by_element else np.atleast_2d(result)
    expected, tolerance = (
        each.reshape(len(reference.rows), -1) for each in (reference.values, reference.tolerance)
    )
    leading = np.unravel_index(reference.rows, matrix.shape[:-1])
    got = matrix[leading].astype(np.float64)
    with np.errstate(all="ignore"):
        # Equal to the rounded reference covers infinities, and values that overflow the dtype.
        rounded = expected.astype(result.dtype).astype(np.float64)
        error = np.abs(got - expected) / tolerance
    agree = (got == expected) | (np.isinf(got) & (got == rounded))
    # An endless tolerance is where an expression is singular within its operands' errors.
    error[agree | (np.isnan(got) & np.isnan(expected)) | (tolerance == np.inf)] = 0
    error[np.isnan(error)] = np.inf

    rows, columns = np.nonzero(error > 1)
    axes = [axis[rows] for axis in leading]
    axes = axes if by_element else [*axes, columns][-result.ndim :]
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(got - expected)[rows, columns], nan=np.inf)
    worst = tuple(
        Mismatch(
            tuple(int(axis[i]) for axis in axes),
            *(float(each[rows[i], columns[i]]) for each in (got, expected, tolerance)),
        )
        for i in np.lexsort((-distance, -error[rows, columns]))[:_WORST_SHOWN]
    )
    region = tuple((int(axis.min()), int(axis.max())) for axis in axes if rows.size)
    stray_nans = int(np.isnan(result).sum() - np.isnan(got).sum())
    return Comparison(
        name, got.size, rows.size, float(error.max()), worst, region, stray_nans, guards_intact
    )
