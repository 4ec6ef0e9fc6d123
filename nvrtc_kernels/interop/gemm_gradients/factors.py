"""The gradients of a GEMM's `a` and `b`, which are more GEMMs."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any

from nvrtc_kernels.interop.gemm_gradients.framework import Framework
from nvrtc_kernels.interop.operands import Array


class FactorGradients:
    """Of a call with these offsets and options."""

    def __init__(self, framework: Framework, offsets: Array, options: Mapping[str, Any]) -> None:
        self._framework, self._offsets = framework, offsets
        self._options = {name: options[name] for name in ("alpha", "precision") if name in options}

    def find(
        self, factors: Sequence[Array], of_accs: Sequence[Array | None], wanted: Collection[int]
    ) -> dict[int, Array]:
        """By their places in `factors`, which are a and each b. `of_accs` are matrices."""
        (a, *b), sum_to = factors, self._framework.sum_to
        a = a[None] if a.ndim == 1 else a
        found: dict[int, Array] = {}
        for i, (weight, dacc) in enumerate(zip(b, of_accs, strict=True), 1):
            weight = weight[:, None] if weight.ndim == 1 else weight
            if dacc is not None and 0 in wanted:
                found[0] = self._of_a(weight, dacc, found.get(0))
            if dacc is not None and i in wanted:
                found[i] = sum_to(self._of_b(a, weight, dacc), weight.shape)
        if 0 in found:
            found[0] = sum_to(found[0], a.shape)
        return {i: each.reshape(factors[i].shape) for i, each in found.items()}

    def _is_along_k(self, weight: Array) -> bool:
        return self._offsets is not None and weight.ndim == 2

    def _of_a(self, weight: Array, dacc: Array, so_far: Array | None) -> Array:
        if self._is_along_k(weight):
            return self._product(weight, dacc.mT, None if so_far is None else so_far.mT).mT
        return self._product(dacc, weight.mT, so_far)

    def _of_b(self, a: Array, weight: Array, dacc: Array) -> Array:
        """In the weight's own layout, so that the framework need not copy it."""
        if self._offsets is None and weight.ndim == 2:  # a batch that shares it is summed along K
            a, dacc = (x.reshape(prod(x.shape[:-1]), x.shape[-1]) for x in (a, dacc))
        if self._framework.is_column_major(weight) and not self._is_along_k(weight):
            return self._product(dacc.mT, a).mT
        return self._product(a.mT, dacc)

    def _product(self, left: Array, right: Array, addend: Array | None = None) -> Array:
        adding = {} if addend is None else {"epilogue": "acc + x", "inputs": {"x": addend}}
        return self._framework.multiply(left, right, None, self._offsets, self._options | adding)
