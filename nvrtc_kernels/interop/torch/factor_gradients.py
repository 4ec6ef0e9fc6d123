"""The gradients of a GEMM's `a` and `b`, which are more GEMMs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

# It takes a, b, c, offsets and options.
Multiply = Callable[[Any, Any, Any, Any, Mapping[str, Any]], Any]


class FactorGradients:
    """Of a call with these offsets and options."""

    def __init__(
        self, multiply: Multiply, offsets: Tensor | None, options: Mapping[str, Any]
    ) -> None:
        self._multiply, self._offsets = multiply, offsets
        self._options = {name: options[name] for name in options.keys() & {"alpha", "precision"}}

    def find(
        self, factors: Sequence[Tensor], of_accs: Sequence[Tensor | None], wanted: Collection[int]
    ) -> dict[int, Tensor]:
        """By their places in `factors`, which are a and each b. `of_accs` are matrices."""
        a, *b = factors
        a = a[None] if a.dim() == 1 else a
        found: dict[int, Tensor] = {}
        for i, (weight, dacc) in enumerate(zip(b, of_accs, strict=True), 1):
            weight = weight[:, None] if weight.dim() == 1 else weight
            if dacc is not None and 0 in wanted:
                found[0] = self._of_a(weight, dacc, found.get(0))
            if dacc is not None and i in wanted:
                found[i] = self._of_b(a, weight, dacc).sum_to_size(weight.shape)
        if 0 in found:
            found[0] = found[0].sum_to_size(a.shape)
        return {i: each.reshape(factors[i].shape) for i, each in found.items()}

    def _is_along_k(self, weight: Tensor) -> bool:
        return self._offsets is not None and weight.dim() == 2

    def _of_a(self, weight: Tensor, dacc: Tensor, so_far: Tensor | None) -> Tensor:
        if self._is_along_k(weight):
            return self._product(weight, dacc.mT, None if so_far is None else so_far.mT).mT
        return self._product(dacc, weight.mT, so_far)

    def _of_b(self, a: Tensor, weight: Tensor, dacc: Tensor) -> Tensor:
        """In the weight's own layout, so that autograd need not copy it."""
        if self._offsets is None and weight.dim() == 2:  # a batch that shares it is summed along K
            a, dacc = a.flatten(0, -2), dacc.flatten(0, -2)
        if weight.stride(-2) == 1 and not self._is_along_k(weight):
            return self._product(dacc.mT, a).mT
        return self._product(a.mT, dacc)

    def _product(self, left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
        adding = {} if addend is None else {"epilogue": "acc + x", "inputs": {"x": addend}}
        return self._multiply(left, right, None, self._offsets, self._options | adding)
