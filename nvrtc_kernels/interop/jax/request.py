"""A call without its arrays, as text. JAX can hash that, and an executable can hold it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nvrtc_kernels.core.dtypes import INT64, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.options import Call
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.spec import OPERATORS, Spec
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.interop.jax.calls import CALLS
from nvrtc_kernels.ops.weights.packed import Origin, PackedWeights, Packing
from nvrtc_kernels.plans.validation import checked_results

Arguments = dict[str, Any]  # a function's operands and options, by name

SEED_WORDS = 4  # a seed comes as so many of uint32, since JAX may have no int64
_WITH_HEADS = {"q", "k", "v", "o", "do", "out", *map(gradient_name, "qkv")}


class Request(NamedTuple):
    operator: str
    arguments: str  # JSON, in which each array is its place among the operands
    heads_last: bool = False  # attention's operands are (B, S, H, D), as in jax.nn

    @classmethod
    def of(
        cls, operator: str, arguments: Arguments, heads_last: bool = False
    ) -> tuple[Self, list[jax.Array]]:
        """With its operands."""
        arrays: list[jax.Array] = []
        encoded = {name: _encode(name, x, arrays) for name, x in arguments.items()}
        return cls(operator, json.dumps(encoded), heads_last), arrays

    @property
    def spec_type(self) -> type[Spec]:
        return OPERATORS[self.operator]

    def restore(self, operands: Sequence[Any]) -> Arguments:
        return {name: _decode(x, operands) for name, x in json.loads(self.arguments).items()}

    def call(self, operands: Sequence[Any]) -> Call:
        return CALLS[self.operator](**self.restore(operands))

    def places(self, count: int) -> dict[str, int]:
        """Of the operands that the call reads, by their names in it."""
        arrays = self.call([Tensor(str(i), INT64, (), ()) for i in range(count)]).arrays
        for name, x in arrays.items():
            if not isinstance(x, Tensor):
                raise SpecError(f"{name} is a {type(x).__name__}. Give a JAX array.")
        return {name: int(x.buffer) for name, x in arrays.items()}

    def describe(self, operands: Sequence[Any]) -> list[Tensor]:
        """As row-major tensors, from anything with a shape and a dtype."""
        names = {i: name for name, i in self.places(len(operands)).items()}
        return [_describe(names.get(i, "An unused operand"), x) for i, x in enumerate(operands)]

    def results(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Checks the call. Each result is dense, with its axes in the order that suits us."""
        call = self.call(operands)
        tensors = {name: self.as_ours(x) for name, x in call.arrays.items()}
        spec = next(self.spec_type._implied(tensors, call.options))
        results = map(self.as_ours, checked_results(spec, tensors, call.options))
        return [Tensor.dense(x.buffer, x.dtype, x.shape, x.meaningful_order) for x in results]

    def as_ours(self, tensor: Tensor) -> Tensor:
        """With its axes as our functions have them. This is its own inverse."""
        is_swapped = self.heads_last and tensor.buffer in _WITH_HEADS
        return tensor.permuted((0, 2, 1, 3)) if is_swapped else tensor


def _describe(name: str, x: Any) -> Tensor:
    if not all(isinstance(n, int) for n in x.shape):
        raise UnsupportedError(f"{name} has the symbolic shape {x.shape}. Give it fixed sizes.")
    if name == "seed" and x.dtype == np.uint32 and x.shape == (SEED_WORDS,):
        return Tensor.dense(name, INT64, (2,))
    return Tensor.dense(name, parse_dtype(x.dtype, f"The dtype of {name}"), tuple(x.shape))


def _encode(name: str, value: Any, arrays: list[jax.Array]) -> Any:
    """Whatever JSON has no type for becomes a list, which starts with its kind."""

    def each(*values: Any) -> list[Any]:
        return [_encode(name, x, arrays) for x in values]

    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case jax.Array() | np.ndarray():
            arrays.append(jnp.asarray(value))
            return ["array", len(arrays) - 1]
        case tuple() | list():
            return ["tuple", *each(*value)]
        case Mapping():
            return ["dict", *each(*value.items())]
        case Scaled():
            return ["scaled", *each(value.data, value.scale, value.block, value.layout)]
        case PackedWeights():
            fields = value._packing.text, value._origin.order, value._transposed
            return ["packed", *each(value._bytes, *fields)]
        case np.dtype() | type():
            return parse_dtype(value, name).name
    raise SpecError(f"{name} holds a {type(value).__name__}. Give JAX arrays, or plain values.")


def _decode(encoded: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    makers: dict[str, Callable[..., Any]] = {
        "array": operands.__getitem__,
        "tuple": lambda *values: values,
        "dict": lambda *pairs: dict(pairs),
        "scaled": Scaled,
        "packed": _packed,
    }
    return makers[encoded[0]](*(_decode(each, operands) for each in encoded[1:]))


def _packed(data: Any, packing: str, order: str, transposed: bool) -> PackedWeights:
    return PackedWeights(data, Packing.parse(packing), Origin(0, (), order), transposed)
