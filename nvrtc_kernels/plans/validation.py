"""Refuses results that a call cannot write, for any operator."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.overlap import overlap, overlaps_itself, same_view
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.tensor import Tensor, Tensors

Pair = tuple[int, ...]  # the positions of a result and another operand, and two bounds


def checked_results(spec: Spec, tensors: Tensors, options: Any) -> list[Tensor]:
    """The call's results as the spec would lay them out. Any that the caller gave must agree."""
    results = spec._results(tensors, options)
    for wanted in results:
        given = tensors.get(wanted.buffer)
        if given is None:
            continue
        if given.shape != wanted.shape or given.dtype is not wanted.dtype:
            raise SpecError(
                f"{given.buffer} is {given.dtype} of shape {given.shape}. "
                f"Make it {wanted.dtype} of shape {wanted.shape}, as the result is."
            )
        if overlaps_itself(given):
            raise SpecError(
                f"{given.buffer} has shape {given.shape} and strides {given.strides}, so it "
                "overlaps itself. Give each element memory of its own."
            )
    return results


def require_writable(results: Sequence[str], read_only: Mapping[str, str]) -> None:
    for name in read_only.keys() & results:
        raise SpecError(f"{name} is {read_only[name]}. Leave it out, and use what is returned.")


def possible_overlaps(tensors: Tensors, results: Sequence[str]) -> list[Pair]:
    """Two views can meet only if the distance between their addresses lies between two bounds."""
    return [
        (i, j, other.span[0] - result.span[1], other.span[1] - result.span[0])
        for i, result in enumerate(tensors.values())
        for j, other in enumerate(tensors.values())
        if result.buffer in results and i != j and result.size and other.size
    ]


class OverlapGuard:
    """Checks, for each call's addresses, that no result shares memory with another operand."""

    def __init__(
        self, pairs: Sequence[Pair], tensors: Callable[[], Tensors], in_place: Container[Any]
    ) -> None:
        self._pairs, self._tensors, self._in_place = pairs, cache(tensors), in_place

    def check(self, addresses: Sequence[int]) -> None:
        for i, j, least, most in self._pairs:
            if least < addresses[i] - addresses[j] < most:
                tensors = list(self._tensors().values())
                self._look_closer(tensors[j], addresses[j], tensors[i], addresses[i])

    def _look_closer(self, other: Tensor, other_at: int, result: Tensor, result_at: int) -> None:
        remedy = "Give it memory of its own."
        if (other.buffer, result.buffer) in self._in_place:
            if same_view(other, other_at, result, result_at):
                return
            remedy = "Make them the very same view, or give it memory of its own."
        if overlap(other, other_at, result, result_at):
            raise SpecError(f"{result.buffer} overlaps {other.buffer}. {remedy}")
