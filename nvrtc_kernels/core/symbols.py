"""Traces arithmetic on sizes, so that the work done for one shape can be replayed for another.

Ordinary code runs on `Symbol`s in place of ints. Each operation is recorded, and each comparison
becomes a guard. Any other use of a symbol, such as hashing or printing it, pins it to its value
with a guard too. So on any sizes that pass the guards, that code would take the same branches, and
a replay gives the numbers that it would.
"""

import operator
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

Operation = Callable[[Any, Any], Any]
Slots = list[Any]  # a trace's sizes, constants and results
Miss = tuple[int, Hashable]  # the guard that failed, and the value that it met
Result = TypeVar("Result", bound=Hashable)

_UNGUARDED = object()
_INTERPRETED_REPLAYS = 32  # compiling takes about as long as these
_INFIX: dict[Operation, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.gt: ">",
}


class Trace:
    def __init__(self, sizes: Sequence[int], varying: Container[int]) -> None:
        """Its `sizes` are symbols at the `varying` positions."""
        self.slots: Slots = list(sizes)
        self._steps: list[tuple[Operation, int, int, int, Any]] = []
        self._constants: dict[int, int] = {}
        self._results: dict[tuple[Operation, int, int], Any] = {}
        self._pinned: set[int] = set()
        self._is_open, self._replays = True, 0
        self.replay: Callable[[Sequence[int]], Slots | Miss] = self._interpret
        self.sizes: list[Any] = [
            Symbol(self, i) if i in varying else n for i, n in enumerate(sizes)
        ]

    def _interpret(self, sizes: Sequence[int]) -> Slots | Miss:
        self._replays += 1
        if self._replays == _INTERPRETED_REPLAYS:
            self.replay = self._compile(len(sizes))
        slots = self.slots.copy()
        slots[: len(sizes)] = sizes
        for operation, left, right, slot, expected in self._steps:
            slots[slot] = value = operation(slots[left], slots[right])
            if expected is not _UNGUARDED and value != expected:
                return slot, value
        return slots

    def _compile(self, size_count: int) -> Any:
        """The same steps as straight-line Python. Values reach it by name, and never as text."""
        names = [f"s{slot}" for slot in range(len(self.slots))]
        scope: dict[str, Any] = dict(zip(names, self.slots, strict=True))
        lines = ["def replay(sizes):", f"[{', '.join(names[:size_count])}] = sizes"]
        for operation, left, right, slot, expected in self._steps:
            scope |= {f"operation{slot}": operation, f"expected{slot}": expected}
            if operation in _INFIX:
                lines.append(f"s{slot} = s{left} {_INFIX[operation]} s{right}")
            else:
                lines.append(f"s{slot} = operation{slot}(s{left}, s{right})")
            if expected is not _UNGUARDED:
                lines.append(f"if s{slot} != expected{slot}: return {slot}, s{slot}")
        exec("\n    ".join([*lines, f"return [{', '.join(names)}]"]), scope)
        return scope["replay"]

    def reader(self, values: Sequence[Any]) -> Callable[[Slots], tuple[Any, ...]]:
        """What gets these values, which may be symbols, from the slots of a replay."""
        places = [self._slot_of(each) for each in values]
        if len(places) > 1:
            return operator.itemgetter(*places)
        return lambda slots: tuple([slots[place] for place in places])

    def close(self) -> None:
        """Frees what only tracing needs. Any symbol that outlives this is a constant."""
        self._is_open = False
        self._results, self._constants, self.sizes = {}, {}, []

    def apply(self, operation: Operation, left: Any, right: Any, is_guard: bool = False) -> Any:
        left, right = self._known(left), self._known(right)
        if Symbol not in (type(left), type(right)):
            return operation(left, right)
        key = operation, self._slot_of(left), self._slot_of(right)
        if key not in self._results:
            value, slot = operation(self.slots[key[1]], self.slots[key[2]]), len(self.slots)
            self.slots.append(value)
            self._steps.append((*key, slot, value if is_guard else _UNGUARDED))
            self._results[key] = value if is_guard else Symbol(self, slot)
        return self._results[key]

    def pin(self, symbol: "Symbol") -> int:
        """From here on the symbol is a constant, so a cache that keeps it shares nothing."""
        value: int = self.apply(_first, symbol, 0, is_guard=True)
        self._pinned.add(symbol.slot)
        return value

    def _known(self, value: Any) -> Any:
        if type(value) is not Symbol:
            return value
        if value.trace is not self:
            return int(value)
        return value if self._is_open and value.slot not in self._pinned else self.slots[value.slot]

    def _slot_of(self, value: Any) -> int:
        if type(value := self._known(value)) is Symbol:
            return value.slot
        slot = len(self.slots)
        if type(value) is not int or self._constants.setdefault(value, slot) == slot:
            self.slots.append(value)
            return slot
        return self._constants[value]


def _arithmetic(operation: Operation, identity: int | None = None, swap: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if type(other) is int and other == identity:
            return self
        if not isinstance(other, int):  # such as a float, or a tuple to repeat
            return operation(other, int(self)) if swap else operation(int(self), other)
        return self.trace.apply(operation, *((other, self) if swap else (self, other)))

    return method


def _comparison(operation: Operation) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float):
            return operation(int(self), other) if hasattr(other, "__index__") else NotImplemented
        return self.trace.apply(operation, self, other, is_guard=True)

    return method


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(int(self), *others)


class Symbol:
    """An int that a trace follows. It is no subclass, since C code could read one unseen."""

    __slots__ = ("slot", "trace")

    def __init__(self, trace: Trace, slot: int) -> None:
        self.trace, self.slot = trace, slot

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that isinstance takes the branch that it would for the value."""
        return int

    def __index__(self) -> int:
        return self.trace.pin(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self), name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    __add__ = __radd__ = _arithmetic(operator.add, identity=0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, identity=1)
    __and__ = __rand__ = _arithmetic(operator.and_)
    __sub__, __rsub__ = _arithmetic(operator.sub, identity=0), _arithmetic(operator.sub, swap=True)
    __floordiv__ = _arithmetic(operator.floordiv, identity=1)
    __rfloordiv__ = _arithmetic(operator.floordiv, swap=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swap=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__, __repr__ = _pinning(hash), _pinning(repr)
    __format__, __pow__ = _pinning(format), _pinning(pow)


def has_symbols(values: Iterable[Any]) -> bool:
    return Symbol in map(type, values)


def computed(function: Callable[..., Result], *sizes: Any) -> Result:
    """Calls a pure function on plain ints. A replay calls it again, and requires the same result.

    This suits a choice among kernels, whose many comparisons would each be a guard.
    """
    trace = next((x.trace for x in sizes if type(x) is Symbol), None)
    if trace is None:
        return function(*sizes)
    arguments = reduce(lambda packed, size: trace.apply(_append, packed, size), sizes, ())
    result: Result = trace.apply(_call, function, arguments, is_guard=True)
    return result


def _first(value: int, _: int) -> int:
    return value


def _append(packed: tuple[int, ...], size: int) -> tuple[int, ...]:
    return *packed, size


def _call(function: Callable[..., Any], arguments: tuple[int, ...]) -> Any:
    return function(*arguments)
