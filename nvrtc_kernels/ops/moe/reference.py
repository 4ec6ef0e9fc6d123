"""A mixture of experts on the host in float64, and how close the kernels must come to it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP32, finfo, parse_dtype
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate, known_inputs
from nvrtc_kernels.core.expressions.parse import parse
from nvrtc_kernels.core.sampling import sample_rows
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES, acc_names, names_of
from nvrtc_kernels.ops.gemm.reference import (
    as_result,
    error_of_sums,
    spread_of_sums,
    values_of_weights,
)
from nvrtc_kernels.ops.gemm.results import parts_of
from nvrtc_kernels.ops.moe.fields import MoeFields
from nvrtc_kernels.ops.moe.options import INTERLEAVED, SAVED

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

_MOST_MULTIPLIES = 2**31
FP32_SUM = 2.0**-21  # of the sizes of a few terms


class HostLayer:
    """A call's operands. A choice is a place in `experts`, counted through its rows."""

    def __init__(self, spec: MoeFields, given: Mapping[str, Any]) -> None:
        self.spec, self.dtype = spec, parse_dtype(spec.dtype)
        self.x, self.top = given["x"].astype(np.float64), given["experts"].shape[1]
        self.weights = given["weights"].astype(np.float64).ravel()
        w_in = given["w_in"] if isinstance(given["w_in"], tuple) else [given["w_in"]]
        self.w_in, self.w_out = (
            list(map(values_of_weights, w_in)),
            values_of_weights(given["w_out"]),
        )
        count, self.width, hidden = self.w_out.shape
        if spec.fused:
            self.w_in = [self.w_in[0][..., half] for half in self.halves]
        bias = given.get("out_bias")
        self.bias = np.zeros((count, hidden)) if bias is None else bias.astype(np.float64)
        ids = given["experts"].ravel()
        self.ids = np.where((ids >= 0) & (ids < count), ids, count)
        self.row_of_choice = np.argsort(np.argsort(self.ids, kind="stable"))

        # The activation, and then the sums that are saved for its gradient.
        parts = parts_of(", ".join([spec._activation, *spec._derivatives.preactivations]))
        names, types = names_of(parts.text, FP32), spec._first._input_types
        self.formula = parse(parts.text, names, types, parts=parts.expressions)
        self.accs = acc_names(parts.text)
        shape = count, len(ids), self.width
        self._inputs = known_inputs(self.formula, given.get("inputs") or {}, shape, COORDINATES)

    @property
    def halves(self) -> list[slice]:
        """Of the columns of a fused pair."""
        if self.spec.fused == INTERLEAVED:
            return [slice(0, None, 2), slice(1, None, 2)]
        return [slice(self.width), slice(self.width, None)]

    def by_expert(self, tokens: Indices) -> Iterator[tuple[int, Indices]]:
        """Each expert, with those choices of these tokens that name it."""
        choices = (tokens[:, None] * self.top + np.arange(self.top)).ravel()
        return ((each, choices[self.ids[choices] == each]) for each in range(len(self.w_out)))

    def known(self, expert: int) -> dict[str, Bounded]:
        """All that the epilogue reads, but its sums."""
        return self._inputs | {"g": Bounded(np.array(expert)), "n": Bounded(np.arange(self.width))}

    def first_gemm(self, expert: int, choices: Indices) -> list[Bounded]:
        """The activation, and then the pre-activations."""
        x, known = Bounded(self.x[choices // self.top]), self.known(expert)
        for name, weights in zip(self.accs, self.w_in, strict=True):
            known[name] = self.product(x, weights[expert], "w_in")
        zeros = np.zeros((len(choices), self.width))
        found = (evaluate(tree, known, FP32) for tree in self.formula.trees)
        return [Bounded(each.value + zeros, each.error + zeros) for each in found]

    def product(self, a: Bounded, b: NDArray[Any], name: str | None = None) -> Bounded:
        """`name` says which weights b is, if it is some."""
        gemm = self.spec._plain_gemm(name) if name else self.spec._gemm(None, None)
        b = b.astype(np.float64)
        carried = spread_of_sums(np.broadcast_to(a.error, a.value.shape), b)
        return Bounded(a.value @ b, error_of_sums(gemm, a.value, b) + carried)

    def rounded(self, given: Bounded) -> Bounded:
        """As it passes from one kernel to the next."""
        limits = finfo(self.dtype.numpy)
        size = np.maximum(np.abs(given.value) + given.error, float(limits.smallest_normal))
        return Bounded(given.value, given.error + float(limits.eps) / 2 * size)


def moe_references(spec: MoeFields, given: Mapping[str, Any], saves: bool) -> dict[str, Reference]:
    layer = HostLayer(spec, given)
    cost = 3 * layer.top * layer.x.shape[1] * layer.width
    tokens = sample_rows(len(layer.x), _MOST_MULTIPLIES // max(cost, 1))
    y = np.zeros((2, len(tokens), layer.x.shape[1]))  # values, and errors
    rows, saved = [np.zeros(0, np.int64)], [np.zeros((2, 0, layer.width))]
    for expert, choices in layer.by_expert(tokens):
        activation, *preactivations = layer.first_gemm(expert, choices)
        sums = layer.product(layer.rounded(activation), layer.w_out[expert], "w_out")
        value, error = layer.rounded(Bounded(sums.value + layer.bias[expert], sums.error))
        weights, at = layer.weights[choices, None], np.searchsorted(tokens, choices // layer.top)
        np.add.at(y[0], at, weights * value)
        np.add.at(y[1], at, np.abs(weights) * (error + FP32_SUM * np.abs(value)))
        rows += [i * len(layer.ids) + layer.row_of_choice[choices] for i in range(len(layer.accs))]
        saved += map(np.array, preactivations)
    references = {"out": Reference(tokens, *as_result(y[0], y[1], layer.dtype))}
    if saves:
        # The rows of the choices that name no expert are zero.
        spare = layer.row_of_choice[layer.ids == len(layer.w_out)]
        rows += [i * len(layer.ids) + spare for i in range(len(layer.accs))]
        values, errors = np.concatenate(
            [*saved, np.zeros((2, len(spare) * len(layer.accs), layer.width))], 1
        )
        references[SAVED] = Reference(np.concatenate(rows), *as_result(values, errors, layer.dtype))
    return references
