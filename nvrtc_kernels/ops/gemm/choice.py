"""Which GEMM kernel a call gets, and in how many parts it cuts K."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm.cost import Estimate, Shape
from nvrtc_kernels.ops.gemm.tiling import Tiling

_ROUNDING = 1 + 1e-9  # may lift a bound just past the time that it equals


class Choice(NamedTuple):
    microseconds: float
    kernel: Tiling
    splits: int  # 1 if nothing is cut


def rank(
    kernels: Sequence[Tiling], shape: Shape, target: Target, splits: int | None
) -> list[Choice]:
    """Each kernel at its best, the fastest first. `splits` is chosen if unset."""
    choices = (_at_best(x, target, splits) for x in _estimates(kernels, shape, target))
    best: dict[Tiling, Choice] = {}
    for each in sorted(choices, key=lambda x: x.microseconds):
        best.setdefault(each.kernel.widest, each)
    return list(best.values())


def fastest(
    kernels: Sequence[Tiling], shape: Shape, targets: Sequence[Target], splits: int | None
) -> list[Choice]:
    """The first of that ranking, for each card."""
    estimates = list(_estimates(kernels, shape, targets[0]))
    return [_fastest(estimates, target, splits) for target in targets]


def _fastest(estimates: Sequence[Estimate], target: Target, splits: int | None) -> Choice:
    best, place = Choice(inf, estimates[0].kernel, 1), 0
    for least, i in sorted((x.least_microseconds(target), i) for i, x in enumerate(estimates)):
        if least > best.microseconds * _ROUNDING:
            break
        choice = _at_best(estimates[i], target, splits)
        if (choice.microseconds, i) < (best.microseconds, place):
            best, place = choice, i
    return best


def _estimates(kernels: Iterable[Tiling], shape: Shape, target: Target) -> Iterable[Estimate]:
    """Less the launches that another one of the same kernel must beat."""
    way = patches = None
    for kernel in kernels:
        rows, columns = shape.oriented(kernel)
        # A kernel's launches come together, and in each cluster from the narrowest to the widest.
        last_way, way = way, (kernel.operands, kernel.widest.tile, kernel.narrows)
        last_patches, patches = patches, (kernel.cluster, kernel.patch_grid(rows, columns))
        (tile_rows, tile_columns), (down, across) = kernel.result_tile, kernel.cluster
        is_too_large = tile_rows * (down - 1) >= rows or tile_columns * (across - 1) >= columns
        if not (kernel.narrows and way == last_way and (patches == last_patches or is_too_large)):
            yield Estimate(kernel, shape, target.capability)


def _at_best(estimate: Estimate, target: Target, splits: int | None) -> Choice:
    kernel, clusters = estimate.kernel, estimate.kernel.sure_clusters(target)
    last_wave, counts = estimate.patches % clusters, {splits or 1}
    if splits is None and last_wave and kernel.can_split:
        # Those that fill half a wave, or one, or two.
        counts |= {halves * clusters // (2 * last_wave) for halves in (1, 2, 4)} - {0}
    cuts = [estimate.split(clusters, count) for count in sorted(counts)]
    time, cut = min(((estimate.microseconds(x, target), x) for x in cuts), key=lambda x: x[0])
    return Choice(time, kernel, cut.parts if cut.split_patches else 1)
