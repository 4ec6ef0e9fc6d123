"""Evaluates a tree in NumPy, with a bound on how far a right kernel's value can lie from that."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.expressions.binding import Coordinates, extents_of
from nvrtc_kernels.core.expressions.inputs import INDEXED
from nvrtc_kernels.core.expressions.intervals import INT64_RANGE
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.expressions.tree import (
    Applied,
    Constant,
    Conversion,
    Element,
    Expression,
    Kind,
    Variable,
)
from nvrtc_kernels.core.tensor import Shape

Array = NDArray[Any]

_TYPES = {Kind.BOOL: np.bool_, Kind.INT: np.int32, Kind.LONG: np.int64, Kind.FLOAT: np.float64}
_erf, _erfc = (np.vectorize(each, otypes=[np.float64]) for each in (math.erf, math.erfc))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _ndtr(x: Array) -> Any:
    return _erfc(-x / math.sqrt(2)) / 2


# On exact operands, a kernel gives these the nearest float.
_ROUNDED: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "sqrt": np.sqrt,
    "//": np.floor_divide,
    "%": np.mod,
    "negate": np.negative,
    "abs": np.abs,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "<<": lambda x, count: x * 2 ** np.clip(count, 0, 63),
    ">>": lambda x, count: x >> np.clip(count, 0, 63),
    "floor": np.floor,
    "~": np.invert,
    "min": np.minimum,
    "max": np.maximum,
    "where": np.where,
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x, least, most: np.minimum(np.maximum(x, least), most),
}
_APPROXIMATE: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "exp2": np.exp2,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "fma": lambda x, y, z: x * y + z,
    "ndtr": _ndtr,
    "tanh": np.tanh,
    "erf": _erf,
    "**": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: np.where(x == -np.inf, 0, x * _ndtr(x)),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
_RESULT_EPS, _ARGUMENT_EPS = 4, 2  # that an approximate function may be off by


class Bounded(NamedTuple):
    value: Array
    error: Any = 0.0  # 0 where a kernel must give this very value


def evaluate(node: Expression, given: Mapping[str, Bounded], real: DType) -> Bounded:
    """`given` has each variable by its C++ name, and each tensor by its parameter's."""
    with np.errstate(all="ignore"):
        return _evaluate(node, given, np.finfo(real.numpy))


def known_inputs(
    formula: Formula, given: Mapping[str, Any], shape: Shape, coordinates: Coordinates
) -> dict[str, Bounded]:
    """As `evaluate` takes them. A bare tensor gets an axis for each coordinate it varies along."""
    known = {}
    for use in formula.uses:
        param, axes, values = use.param, use.type.axes, np.asarray(given[use.name])
        if use.broadcasts:
            wanted = use.broadcast_shape(values.shape, extents_of(shape, coordinates))
            values = np.broadcast_to(values, wanted)
        if axes is not None and INDEXED not in axes:
            spans, picks = [coordinates[axis] for axis in axes], [slice(1)] * len(shape)
            for span in spans:
                picks[span] = [slice(None)] * len(shape[span])
            extents = [math.prod(shape[span]) for span in spans] or [1]
            values = np.broadcast_to(values, shape)[tuple(picks)]
            values = values.reshape(extents if values.size else [0] * len(extents))
        known[f"p.{param}" if axes is None else param] = Bounded(values)
    return known


def _evaluate(node: Expression, given: Mapping[str, Bounded], real: np.finfo[Any]) -> Bounded:
    def operands(*children: Expression) -> list[Bounded]:
        return [_evaluate(child, given, real) for child in children]

    value: Array
    error: Any
    match node:
        case Constant():
            value, error = np.asarray(node.value, _TYPES[node.kind]), 0.0
        case Variable():
            value, error = given[node.cpp]
        case Conversion():
            value, error = _spread(lambda x: x.astype(_TYPES[node.kind]), operands(node.operand))
        case Element():
            tensor = given[node.param].value
            value, error = _spread(lambda *at: _element(tensor, at), operands(*node.indices))
        case Applied(operation=name) if node.saturates:
            value, error = _spread(partial(_saturated, name), operands(*node.operands))
        case Applied(operation=name) if name in _ROUNDED or node.kind is not Kind.FLOAT:
            value, error = _spread((_ROUNDED | _APPROXIMATE)[name], operands(*node.operands))
        case Applied(operation=name):
            value, error = _approximate(name, operands(*node.operands), real)
    value = np.asarray(value).astype(_TYPES[node.kind])
    if node.kind is not Kind.FLOAT:
        return Bounded(value, error)
    # An exact operand is rounded just as the kernel rounds it. The rest may go either way.
    rounded = value.astype(real.dtype).astype(np.float64)
    may_overflow = np.isinf(rounded) != np.isinf((np.abs(value) + error).astype(real.dtype))
    rounding = float(real.eps) * np.maximum(np.abs(value), float(real.smallest_normal))
    error = np.where((error == 0) | np.isinf(rounded), 0, error + rounding)
    return Bounded(rounded, np.where(may_overflow, np.inf, error))


def _saturated(name: str, *operands: Array) -> Array:
    """In int64, which is exact unless float64 shows the value to be out of range."""
    function = (_ROUNDED | _APPROXIMATE)[name]
    wrapped, near = function(*operands), function(*(x.astype(np.float64) for x in operands))
    has_wrapped = (np.abs(near - wrapped) > 2.0**62) & ((name != "//") | (operands[-1] != 0))
    return np.where(has_wrapped, np.where(near < 0, *INT64_RANGE), wrapped)


def _approximate(name: str, operands: list[Bounded], real: np.finfo[Any]) -> Bounded:
    eps, (x, error_of_x) = float(real.eps), operands[0]
    size = np.nan_to_num(np.abs(x), posinf=0)
    moved = Bounded(x, error_of_x + _ARGUMENT_EPS * eps * size * (name != "**"))
    value, error = _spread(_APPROXIMATE[name], [moved, *operands[1:]])
    error = error + _RESULT_EPS * eps * np.nan_to_num(np.abs(value), posinf=0)
    # Results that would be subnormal may be zero. The normal distribution's far tail is right only
    # absolutely.
    absolute = {"gelu": eps * np.minimum(size, 1), "ndtr": eps}
    floor = absolute.get(name, float(real.smallest_normal) * 4 * size)
    return Bounded(value, error + floor + float(real.smallest_normal))


def _spread(function: Callable[..., Any], operands: list[Bounded]) -> Bounded:
    """The function's value, and how far it moves as each operand moves by its own error."""
    values = [each.value for each in operands]
    value = np.asarray(function(*values))
    total: Any = 0.0
    for i, (centre, error) in enumerate(operands):
        if not np.any(error):
            continue
        ends = [centre ^ (error > 0)] if centre.dtype == bool else [centre - error, centre + error]
        worst: Any = 0.0
        for end in ends:
            moved = function(*values[:i], np.asarray(end).astype(centre.dtype), *values[i + 1 :])
            same = (moved == value) | (np.isnan(moved) & np.isnan(value))
            distance = np.abs(np.subtract(moved, value, dtype=np.float64))
            worst = np.maximum(worst, np.where(same, 0, np.nan_to_num(distance, nan=np.inf)))
        total = total + np.where(np.isinf(error), np.inf, worst)
    return Bounded(value, total)


def _element(tensor: Array, indices: tuple[Array, ...]) -> Array:
    at = np.broadcast_arrays(*indices)
    inside = np.all([(i >= 0) & (i < n) for i, n in zip(at, tensor.shape, strict=True)], axis=0)
    values = np.zeros(inside.shape, np.int64 if tensor.dtype.kind in "iub" else np.float64)
    values[inside] = tensor[tuple(i[inside] for i in at)]
    return values
