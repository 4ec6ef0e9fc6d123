"""The tree. Operators mean what they do in Python, on floats, int32, int64 and bool.

Integers never wrap: an operation that could leave int32 is done in int64, which saturates.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from nvrtc_kernels.core import dtypes
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.intervals import (
    INT32_RANGE,
    INT64_RANGE,
    Interval,
    interval_of,
    within,
)


class Kind(IntEnum):
    """Mixed operands are converted to the greatest of their kinds."""

    BOOL = auto()
    INT = auto()
    LONG = auto()
    FLOAT = auto()


class Rule(Enum):
    """How an operation's kinds follow from its operands'."""

    NUMBER = auto()  # a bool counts as an int
    REAL = auto()
    COMPARISON = auto()
    BITS = auto()  # logical on bools
    SHIFT = auto()  # a bool counts as an int, and a float is refused
    CHOICE = auto()  # a condition, then two values
    POWER = auto()  # whole only if the exponent is known not to be negative


class Operation(NamedTuple):
    arity: int
    rule: Rule


OPERATIONS = {
    **dict.fromkeys(("+", "-", "*", "//", "%", "min", "max"), Operation(2, Rule.NUMBER)),
    **dict.fromkeys(("negate", "abs", "relu"), Operation(1, Rule.NUMBER)),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), Operation(2, Rule.COMPARISON)),
    **dict.fromkeys(("&", "|", "^"), Operation(2, Rule.BITS)),
    **dict.fromkeys(("<<", ">>"), Operation(2, Rule.SHIFT)),
    **dict.fromkeys(("sin", "cos", "floor", "log1p", "ndtr", "exp2"), Operation(1, Rule.REAL)),
    **dict.fromkeys(("exp", "log", "sqrt", "rsqrt", "tanh", "erf"), Operation(1, Rule.REAL)),
    **dict.fromkeys(("sigmoid", "silu", "gelu", "gelu_tanh"), Operation(1, Rule.REAL)),
    "/": Operation(2, Rule.REAL),
    "**": Operation(2, Rule.POWER),
    "~": Operation(1, Rule.BITS),
    "fma": Operation(3, Rule.REAL),
    "clip": Operation(3, Rule.NUMBER),
    "where": Operation(3, Rule.CHOICE),
}

_INSTRUCTIONS = {
    **dict.fromkeys(("**", "//", "%", "sin", "cos"), 20),
    **dict.fromkeys(("erf", "log", "log1p", "ndtr"), 10),
    "tanh": 6,
    "gelu": 5,
    "/": 4,
}
MOST_INLINED = 96  # instructions, since a kernel holds up to 128 copies

DTYPE_KINDS = {
    dtypes.BOOL: Kind.BOOL,
    **dict.fromkeys((dtypes.INT8, dtypes.UINT8, dtypes.INT32), Kind.INT),
    dtypes.INT64: Kind.LONG,
    **dict.fromkeys((dtypes.FP16, dtypes.BF16, dtypes.FP32, dtypes.FP64), Kind.FLOAT),
    **dict.fromkeys((*dtypes.FP8, dtypes.E8M0), Kind.FLOAT),
}
_KIND_RANGES = {Kind.BOOL: (0, 1), Kind.INT: INT32_RANGE, Kind.LONG: INT64_RANGE}
_BYTE_RANGES = {dtypes.INT8: (-128, 127), dtypes.UINT8: (0, 255)}


@dataclass(frozen=True)
class Constant:
    value: float
    kind: Kind


@dataclass(frozen=True)
class Variable:
    cpp: str  # chosen by the operator: no text of a user's reaches the source
    kind: Kind
    interval: Interval | None = None  # if it is narrower than its kind's


@dataclass(frozen=True)
class Element:
    """Of the tensor in the kernel's parameters `<param>`, `<param>_shape` and `<param>_strides`."""

    param: str
    dtype: dtypes.DType
    indices: tuple["Expression", ...]
    is_bare: bool = False  # then its indices are coordinates, and its last stride is 1

    @property
    def kind(self) -> Kind:
        return DTYPE_KINDS[self.dtype]


@dataclass(frozen=True)
class Conversion:
    operand: "Expression"
    kind: Kind


@dataclass(frozen=True)
class Applied:
    """Made by `apply`, so its operands have the kinds that the operation takes."""

    operation: str
    operands: tuple["Expression", ...]
    kind: Kind
    interval: Interval | None = None  # of an integer's exact value

    @property
    def saturates(self) -> bool:
        return self.interval is not None and not within(self.interval, INT64_RANGE)


Expression = Constant | Variable | Element | Conversion | Applied


def children(node: Expression) -> tuple[Expression, ...]:
    match node:
        case Element(indices=found) | Applied(operands=found):
            return found
        case Conversion():
            return (node.operand,)
    return ()


def walk(node: Expression) -> Iterator[Expression]:
    yield node
    for child in children(node):
        yield from walk(child)


def with_children(node: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """`change` must keep each child's kind."""
    match node:
        case Applied():
            return replace(node, operands=tuple(map(change, node.operands)))
        case Element():
            return replace(node, indices=tuple(map(change, node.indices)))
        case Conversion():
            return replace(node, operand=change(node.operand))
    return node


def substitute(node: Expression, others: Mapping[Expression, Expression]) -> Expression:
    return others.get(node) or with_children(node, lambda child: substitute(child, others))


def count_uses(trees: Iterable[Expression]) -> Counter[Expression]:
    """Of each distinct node, if equal ones are computed once. Operands come before their users."""
    uses = Counter[Expression]()

    def visit(node: Expression) -> None:
        if node not in uses:
            for child in children(node):
                visit(child)
        uses[node] += 1

    for tree in trees:
        visit(tree)
    return uses


def common_subexpressions(trees: Iterable[Expression]) -> list[Expression]:
    uses = count_uses(trees)
    return [x for x, count in uses.items() if count > 1 and isinstance(x, Applied | Element)]


def bounds_of(node: Expression) -> Interval:
    """Of an integer or a bool."""
    least, most = _KIND_RANGES[node.kind]
    match node:
        case Constant():
            return int(node.value), int(node.value)
        case Variable(interval=(low, high)) | Applied(interval=(low, high)):
            return min(max(low, least), most), max(min(high, most), least)
        case Element() if node.dtype in _BYTE_RANGES:
            return _BYTE_RANGES[node.dtype]
        case Conversion() if node.operand.kind < node.kind:
            return bounds_of(node.operand)
    return least, most


def count_instructions(nodes: Iterable[Expression]) -> int:
    """Roughly."""
    return sum(
        _INSTRUCTIONS.get(x.operation, 1) if isinstance(x, Applied) else 2 * isinstance(x, Element)
        for x in nodes
    )


def constant(value: float) -> Constant:
    if isinstance(value, bool):
        return Constant(value, Kind.BOOL)
    if isinstance(value, int) and abs(value) < 2**63:
        return Constant(value, Kind.INT if abs(value) < 2**31 else Kind.LONG)
    return Constant(value, Kind.FLOAT)


def convert(operand: Expression, kind: Kind) -> Expression:
    return operand if operand.kind is kind else Conversion(operand, kind)


def as_number(operand: Expression) -> Expression:
    return convert(operand, max(operand.kind, Kind.INT))


def apply(operation: str, *given: Expression | float) -> Applied:
    arity, rule = OPERATIONS[operation]
    if len(given) != arity:
        raise SpecError(f"{operation} was given {len(given)} operands. Give it {arity}.")
    operands = [each if isinstance(each, Expression) else constant(each) for each in given]
    condition = [convert(operands.pop(0), Kind.BOOL)] if rule is Rule.CHOICE else []
    kind = max(operand.kind for operand in operands)
    if rule in (Rule.BITS, Rule.SHIFT) and kind is Kind.FLOAT:
        raise SpecError(f"{operation} was given a float. Give it bools or integers.")
    last = operands[-1]
    stays_whole = isinstance(last, Constant) and last.value >= 0
    if rule is Rule.REAL or (rule is Rule.POWER and not stays_whole):
        kind = Kind.FLOAT
    elif rule in (Rule.NUMBER, Rule.POWER, Rule.SHIFT):
        kind = max(kind, Kind.INT)
    interval = None
    if kind in (Kind.INT, Kind.LONG) and rule is not Rule.COMPARISON:
        interval = interval_of(operation, list(map(bounds_of, operands)))
        kind = kind if within(interval, INT32_RANGE) else Kind.LONG
    converted = (*condition, *(convert(operand, kind) for operand in operands))
    return Applied(operation, converted, Kind.BOOL if rule is Rule.COMPARISON else kind, interval)
