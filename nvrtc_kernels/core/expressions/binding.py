"""Matches a call's inputs with an expression's, and lays out the kernel's parameters for them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod

from nvrtc_kernels.core.dtypes import BOOL, FP32, FP64, INT32, INT64, DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.inputs import (
    INDEXED,
    MOST_AXES,
    Declarations,
    Given,
    InputType,
    argument_name,
    identifier,
    parse_type,
)
from nvrtc_kernels.core.expressions.parse import BROADCASTING, Formula
from nvrtc_kernels.core.expressions.text import Text
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.core.params import DOUBLE, FLOAT, INT, LONG, ParamType, pointer_to
from nvrtc_kernels.core.program import Argument, Scalar
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes

# For each coordinate, the axes that it counts through, in the shape that bare tensors broadcast to.
Coordinates = Mapping[str, slice]

_NUMBER_PARAMS = {
    FP32: FLOAT,
    FP64: DOUBLE,
    INT32: INT,
    INT64: LONG,
    BOOL: ParamType("bool", "?", 1),
}
_WIDER_NUMBERS = {"bool": ("bool",), "int": ("int", "int64", "float"), "int64": ("int64", "float")}
_MOST_IMPLIED = 64


def implied_declarations(
    texts: Sequence[Text],
    given: Given,
    tensors: Mapping[str, Tensor],
    shape: Shape,
    coordinates: Coordinates,
) -> Iterator[Declarations]:
    """The ways to declare a call's inputs, best first. An axis of size 1 may or may not vary."""
    bare = {x: (text, at) for text in texts for x, (at, is_bare) in text.uses().items() if is_bare}
    choices = []
    for name, number in given:
        use = bare.get(identifier(name))
        tensor = tensors.get(argument_name(name))
        if tensor is None:
            types = [str(number)]
        elif use:
            if problem := _misfit(tensor, shape):
                raise use[0].error(use[1], problem)
            axes = _possible_axes(tensor, shape, coordinates)
            types = [str(InputType(tensor.dtype, each)) for each in axes]
        else:
            types = [str(InputType(tensor.dtype, (INDEXED,) * min(tensor.rank, MOST_AXES)))]
        choices.append([(name, each) for each in types])
    return islice(product(*sorted(choices)), _MOST_IMPLIED)


def require_declared(
    declared: Declarations, given: Given, tensors: Mapping[str, Tensor], coordinates: Coordinates
) -> None:
    if sorted(dict(given)) != list(dict(declared)):
        raise SpecError(
            f"The call's inputs are {list(dict(given))}, but the spec's are "
            f"{list(dict(declared))}. Change one."
        )
    for (name, text), (_, number) in zip(declared, sorted(given), strict=True):
        wanted = parse_type(text, name, tuple(coordinates))
        tensor = tensors.get(argument_name(name))
        if tensor is None:
            fits = text in _WIDER_NUMBERS.get(str(number), ("float",))
        else:
            fits = wanted.axes is not None and tensor.dtype is wanted.dtype
        if not fits:
            found = f"a Python {number}" if tensor is None else f"a tensor of {tensor.dtype}"
            raise SpecError(
                f"{argument_name(name)} is {found}, but the spec has {text!r}. Change one."
            )


def require_shapes(
    formula: Formula, tensors: Mapping[str, Tensor], shape: Shape, coordinates: Coordinates
) -> None:
    for _, name, (_, axes), place, _ in formula.uses:
        if axes is None:
            continue
        tensor = tensors[argument_name(name)]
        has = f"{tensor.buffer} has shape {tensor.shape}"
        if INDEXED in axes:
            if tensor.rank != len(axes):
                raise formula.text.error(place, f"{has}. Give one index for each axis.")
            if max(tensor.shape) > MAX_EXTENT:
                raise formula.text.error(place, f"{has}. Keep each axis within {MAX_EXTENT:,}.")
        elif problem := _misfit(tensor, shape):
            raise formula.text.error(place, problem)
        elif extra := set(_varying(tensor, shape, coordinates)) - set(axes):
            problem = f"{has}, so it varies along {', '.join(sorted(extra))}. Declare that too."
            raise formula.text.error(place, problem)


def extents_of(shape: Shape, coordinates: Coordinates) -> dict[str, int]:
    return {name: prod(shape[axes]) for name, axes in coordinates.items()}


def require_reach(
    formula: Formula, tensors: Mapping[str, Tensor], extents: Mapping[str, int]
) -> None:
    """An axis that a coordinate runs off is a mistake, and would silently read zeros."""
    for name, axis, place in formula.plain_indices:
        tensor, extent = tensors[argument_name(name)], extents.get(place.id, 0)
        may_broadcast = place.id in BROADCASTING
        if tensor.shape[axis] < extent and not (may_broadcast and tensor.shape[axis] == 1):
            raise formula.text.error(
                place,
                f"{tensor.buffer} has shape {tensor.shape}, but {place.id} takes {extent} values. "
                f"Give axis {axis} that size{', or 1' * may_broadcast}.",
            )


def declare_input(param: str, used: InputType, real: DType) -> dict[str, ParamType]:
    if used.axes is None:
        return {param: _NUMBER_PARAMS[real if used.dtype is FP32 else used.dtype]}
    rank = max(len(used.axes), 1)
    return {
        param: pointer_to(f"const {used.dtype.cpp}"),
        f"{param}_shape": INT.array(rank),
        f"{param}_strides": LONG.array(rank),
    }


def bind_input(param: str, value: Tensor | Scalar) -> dict[str, Argument]:
    if isinstance(value, Scalar):
        return {param: value}
    return {param: value, f"{param}_shape": value.shape, f"{param}_strides": value.strides}


def spread_along(
    tensor: Tensor, axes: Sequence[str], shape: Shape, coordinates: Coordinates
) -> Tensor:
    """A bare input, broadcast along the coordinates that it may vary along, and no others."""
    kept = {axis for name in axes for axis in range(len(shape))[coordinates[name]]}
    return tensor.broadcast_to(tuple(n if axis in kept else 1 for axis, n in enumerate(shape)))


def view_along(
    tensor: Tensor, axes: Sequence[str], shape: Shape, coordinates: Coordinates
) -> Tensor | None:
    """The same, with one axis for each of those coordinates, if a view can have that."""
    whole, spans = spread_along(tensor, axes, shape, coordinates), [coordinates[x] for x in axes]
    runs = [merge_axes(whole.shape[span], [whole.strides[span]])[1][0] for span in spans]
    if any(len(run) > 1 for run in runs):
        return None
    return whole.with_axes([prod(shape[span]) for span in spans] or [1], [*map(sum, runs)] or [0])


def _misfit(tensor: Tensor, shape: Shape) -> str | None:
    if tensor.broadcasts_to(shape):
        return None
    return (
        f"{tensor.buffer} has shape {tensor.shape}, which does not broadcast to {shape}. "
        "Reshape it, or index it."
    )


def _varying(tensor: Tensor, shape: Shape, coordinates: Coordinates) -> list[str]:
    strides = tensor.broadcast_to(shape).strides
    return [name for name, axes in coordinates.items() if any(strides[axes]) and 0 not in shape]


def _possible_axes(tensor: Tensor, shape: Shape, coordinates: Coordinates) -> list[tuple[str, ...]]:
    varying, options = _varying(tensor, shape, coordinates), []
    for name, axes in coordinates.items():
        hidden = tensor.shape[axes] and (set(shape[axes]) == {1} or 0 in shape)
        options.append([name] if name in varying else [name, ""] if hidden else [""])
    return [tuple(filter(None, each)) for each in product(*options)]
