"""The gradients of a mixture of experts on the host, with finite differences for slopes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP64, parse_dtype
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.ops.gemm.reference import as_result
from nvrtc_kernels.ops.moe.backward.fields import BackwardFields
from nvrtc_kernels.ops.moe.options import SAVED, W_IN
from nvrtc_kernels.ops.moe.reference import FP32_SUM, Floats, HostLayer, Indices

_NUDGE = 2.0**-24
_FP32_FUNCTION = (
    2.0**-18
)  # how far the kernel's value of an activation, or of its slope, may be off
_LONG_SUM = 2.0**-19


def saved_on_host(spec: BackwardFields, given: Mapping[str, Any]) -> NDArray[Any]:
    layer = HostLayer(spec, given)
    saved = np.zeros((len(layer.accs), len(layer.ids), layer.width))
    for expert, choices in layer.by_expert(np.arange(len(layer.x))):
        saved[:, layer.row_of_choice[choices]] = [
            x.value for x in layer.first_gemm(expert, choices)[1:]
        ]
    return saved.astype(layer.dtype.numpy)


def gradient_references(spec: BackwardFields, given: Mapping[str, Any]) -> dict[str, Reference]:
    host = _HostGradients(spec, given)
    operands = dict(given) | {argument_name(x): y for x, y in (given.get("inputs") or {}).items()}
    references = {}
    for name in spec._wanted:
        dtype = host.dtype if name.startswith("w_") else parse_dtype(operands[name].dtype)
        values, errors = host.of(name, operands)
        width = values.shape[-1] if values.ndim and values.size else 1
        values, errors = (np.reshape(x, (-1, width)) for x in as_result(values, errors, dtype))
        references[gradient_name(name)] = Reference(np.arange(len(values)), values, errors)
    return references


class _HostGradients(HostLayer):
    """Each array of `_found` has a first axis of two: the values, and their errors."""

    def __init__(self, spec: BackwardFields, given: Mapping[str, Any]) -> None:
        super().__init__(spec, given)
        self._dy, self._saved = (given[name].astype(np.float64) for name in ("dy", SAVED))
        self._params = {argument_name(use.name): use.param for use in self.formula.uses}
        shapes = {"x": self.x.shape, "weights": self.weights.shape, "out_bias": self.bias.shape}
        shapes |= dict.fromkeys(W_IN, self.w_in[0].shape) | {"w_out": self.w_out.shape}
        shapes |= dict.fromkeys(spec._wanted_inputs, self.w_out.shape[:2])
        self._found = {name: np.zeros((2, *shape)) for name, shape in shapes.items()}
        for expert, choices in self.by_expert(np.arange(len(self.x))):
            self._add_expert(expert, choices)

    def of(self, name: str, operands: Mapping[str, Any]) -> Floats:
        found = self._found[name]
        if name == "w_in" and self.spec.fused:
            found = np.zeros((*found.shape[:-1], 2 * self.width))
            for half, each in zip(self.halves, W_IN, strict=True):
                found[..., half] = self._found[each]
        if name in self.spec._wanted_inputs:
            shape = operands[name].shape
            kept = "".join(
                x for x, n in zip(self.spec._coordinates_of(name), shape, strict=False) if n != 1
            )
            return np.asarray(np.einsum(f"vgn->v{kept}", found).reshape(2, *shape))
        return found.reshape(2, *operands[name].shape) if name == "weights" else found

    def _add_expert(self, expert: int, choices: Indices) -> None:
        found, tokens, weights = self._found, choices // self.top, self.weights[choices, None]
        known, dy = self._at_saved(expert, choices), self._dy[tokens]
        value = self._value(known)
        size = 1 + np.abs(value) + np.abs(self._saved[:, self.row_of_choice[choices]]).sum(0)
        activation = Bounded(value, _FP32_FUNCTION * size)
        upstream = self.product(Bounded(dy), self.w_out[expert].T, "w_out")

        def gradient(name: str | None) -> Bounded:
            slope = self._slope(known, name) if name else Bounded(0 * size)
            slope = Bounded(
                slope.value, slope.error + _FP32_FUNCTION * (size + np.abs(slope.value))
            )
            return _times(_times(upstream, Bounded(weights)), slope)

        for name, acc, w_in in zip(W_IN, self.accs, self.w_in, strict=False):
            dz = self.rounded(gradient(acc))
            found[name][:, expert] = self._over_rows(dz, self.x[tokens]).mT
            # A pair's products may each be rounded, and so may their sum.
            rows = self.rounded(self.rounded(self.product(dz, w_in[expert].T, "w_in")))
            for total, each in zip(found["x"], rows, strict=True):
                np.add.at(total, tokens, each)
        weighted = self.rounded(_times(activation, Bounded(weights)))
        found["w_out"][:, expert] = self._over_rows(weighted, dy)
        found["out_bias"][:, expert] = _summed(Bounded(weights * dy), 0)
        found["weights"][:, choices] = _summed(_times(activation, upstream), 1)
        found["weights"][:, choices] += _summed(Bounded(dy * self.bias[expert]), 1)
        for name in self.spec._wanted_inputs:
            found[name][:, expert] = _summed(gradient(self._params.get(name)), 0)

    def _over_rows(self, left: Bounded, right: Floats) -> Floats:
        return np.array(self.product(Bounded(left.value.T, left.error.T), right))

    def _at_saved(self, expert: int, choices: Indices) -> dict[str, Bounded]:
        """With the sums that give the saved pre-activations, each of which is +-acc plus a rest."""
        known, saved = self.known(expert), self._saved[:, self.row_of_choice[choices]]
        for name, tree, each in zip(self.accs, self.formula.trees[1:], saved, strict=True):
            rest, moved = (
                evaluate(tree, known | {name: Bounded(np.array(x))}, FP64).value for x in (0.0, 1.0)
            )
            known[name] = Bounded((each - rest) * np.sign(moved - rest))
        return known

    def _value(self, known: Mapping[str, Bounded]) -> Floats:
        value = evaluate(self.formula.trees[0], known, FP64).value
        return np.broadcast_to(value.astype(np.float64), known[self.accs[0]].value.shape)

    def _slope(self, known: dict[str, Bounded], name: str) -> Bounded:
        """At a kink, anything between the slopes on its two sides is right."""
        centre = known[name].value.astype(np.float64)
        below, at, above = (
            self._value(known | {name: Bounded(centre + by)}) for by in (-_NUDGE, 0, _NUDGE)
        )
        return Bounded(
            (above - below) / (2 * _NUDGE), np.abs(above + below - 2 * at) / (2 * _NUDGE)
        )


def _times(a: Bounded, b: Bounded) -> Bounded:
    value = a.value * b.value
    moved = np.abs(a.value) * b.error + (np.abs(b.value) + b.error) * a.error
    return Bounded(value, moved + FP32_SUM * np.abs(value))


def _summed(terms: Bounded, axis: int) -> Floats:
    errors = terms.error + _LONG_SUM * np.abs(terms.value)
    return np.array([terms.value.sum(axis), errors.sum(axis)])
