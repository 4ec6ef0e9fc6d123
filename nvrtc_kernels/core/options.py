"""An operator's options: the keywords of its function.

An operator declares them once, as a TypedDict in which each key is annotated with an `Option`.
The function's signature, the spec's fields, the command's flags and the PyTorch schema all come
from that declaration, through `Keywords`.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import Field, dataclass, make_dataclass
from functools import partial
from inspect import Parameter, signature
from typing import Any, NamedTuple, TypeVar, get_type_hints

import numpy as np

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError, suggest
from nvrtc_kernels.core.expressions.inputs import sort_inputs
from nvrtc_kernels.core.fields import parse_flag, parse_fp32, require_same
from nvrtc_kernels.core.scaled import ScaleLayouts, split_scaled
from nvrtc_kernels.core.tensor import Shape, Tensors

Arrays = dict[str, Any]
Scalars = dict[str, float]
Draw = Callable[[np.random.Generator, Shape], Any]  # a random value, for a problem of this shape
Function = TypeVar("Function", bound=Callable[..., Any])


class Options(tuple[tuple[str, Any], ...]):
    """What the options of one call decide, beside its arrays and scalars: a key for each."""

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self).get(name, default)

    @property
    def scaled(self) -> ScaleLayouts:
        return tuple(self.get("scaled", ()))


class Call(NamedTuple):
    """A function's arguments, sorted by what they decide."""

    arrays: Arrays  # operands, and any results that the caller supplies
    scalars: Scalars  # launch arguments
    options: Options


_NO_OPTIONS = Options()
_new_call = partial(tuple.__new__, Call)  # a third of the time of Call(...)


class Option:
    type: declare.ValueType
    default: Any = None
    field: Field[Any] | None = None  # of the spec, under the option's name
    draw: Draw | None = None  # for `check`, if the spec has the option

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> Hashable:
        """Adds a value to a call. Calls that return equal keys share their kernels and steps."""
        raise NotImplementedError

    def fields(self, name: str) -> dict[str, Field[Any]]:
        return {name: self.field} if self.field else {}

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        """The values that a call gives those fields. `key` is None if it has no such option."""
        return {}

    def require(self, name: str, spec: Any, tensors: Tensors, key: Any) -> None:
        for field, value in self.implied(name, tensors, key).items():
            require_same(getattr(spec, field), value, field)


class Constant(Option):
    """Compiled into the kernel, so a plan takes it from its spec."""

    def __init__(self, field: Field[Any]) -> None:
        self.field, self.default, self.type = field, field.default, field.metadata["type"]

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> Any:
        return value

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        return {name: key}

    def require(self, name: str, spec: Any, tensors: Tensors, key: Any) -> None:
        pass


class OutDType(Constant):
    def __init__(self, supported: Sequence[DType]) -> None:
        super().__init__(declare.dtype(supported, "Of the result."))

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        return {name: tensors["out"].dtype if key is None and "out" in tensors else key}


class Switch(Option):
    """It needs no other kernel."""

    type, default = "bool", False

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> bool:
        return parse_flag(value, name)


@dataclass(eq=False)
class Number(Option):
    """A launch argument, whose key says whether it is nonzero. If it needs code in the kernel,
    `field` is a switch that says whether calls give it."""

    type = "float"
    default: float | None = None
    field: Field[Any] | None = None
    draw: Draw | None = None
    parse: declare.Parser = parse_fp32

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> bool:
        scalars[name] = number = self.parse(value, name)
        return bool(number)

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        return {name: key is not None} if self.field else {}


class Array(Option):
    """A device array, which broadcasts along the coordinates `axes`, if it names any. If it needs
    code in the kernel, the spec holds which of `dtypes` calls give."""

    type = "array"

    def __init__(
        self, axes: str = "", dtypes: Sequence[DType] = (), help: str = "", draw: Draw | None = None
    ) -> None:
        self.axes, self.draw = axes, draw
        self.field = declare.dtype(dtypes, help) if dtypes else None

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> None:
        arrays[name] = value

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        given = tensors.get(name)
        return {name: given and given.dtype.name} if self.field else {}


class Inputs(Option):
    """What expressions read. A call may fit several declarations, so its operator matches them."""

    type = "inputs"
    field = declare.value("inputs", "Of an expression, as 'bias=bf16[n]' or s=float.", ())

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> Hashable:
        return sort_inputs(value, arrays, scalars)


def require_known_options(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise SpecError(f"{function} has no option {name!r}. {suggest(name, known)}")


class Keywords(dict[str, Option]):
    """The options that a TypedDict declares, by name."""

    def __init__(self, declaration: type = object) -> None:
        self._hints = get_type_hints(declaration, include_extras=True)
        super().__init__({name: hint.__metadata__[0] for name, hint in self._hints.items()})
        self.fields = {k: x for name in self for k, x in self[name].fields(name).items()}

    def call(self, arrays: Arrays, given: Mapping[str, Any], results: Arrays | None) -> Call:
        """Sorts the options that a function was given. `results` are those in `out`."""
        scalars: Scalars = {}
        keys = []
        for name, value in given.items():
            if (option := self.get(name)) is None:
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            if value is not option.default:
                keys.append((name, option.take(name, value, arrays, scalars)))
        if results:
            arrays |= results
        if layouts := split_scaled(arrays):
            keys.append(("scaled", layouts))
        return _new_call((arrays, scalars, Options(keys) if keys else _NO_OPTIONS))

    def for_plan(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in given:
            if isinstance(self.get(name), Constant):
                raise TypeError(f"A plan takes {name} from its spec. Give it there.")
        return given

    def implied(self, tensors: Tensors, options: Options) -> dict[str, Any]:
        """The fields of a spec that a call's options decide."""
        keys = dict(options)
        values: dict[str, Any] = {}
        for name, option in self.items():
            absent = option.default if isinstance(option, Constant) else None
            values |= option.implied(name, tensors, keys.get(name, absent))
        return values

    def require(self, spec: Any, tensors: Tensors, options: Options) -> None:
        keys = dict(options)
        for name, option in self.items():
            option.require(name, spec, tensors, keys.get(name))

    def spec_fields(self) -> Any:
        """A base class that gives a spec the options' fields."""
        fields = [(name, Any, copy(field)) for name, field in self.fields.items()]
        return make_dataclass("OptionFields", fields, frozen=True, kw_only=True)

    def spell_out(self, function: Function) -> Function:
        """Shows each option in place of the function's `**options`, to `help` and `inspect`."""
        plain = signature(function)
        *named, _ = plain.parameters.values()
        kind = Parameter.KEYWORD_ONLY
        options = [
            Parameter(name, kind, default=self[name].default, annotation=hint.__origin__)
            for name, hint in self._hints.items()
        ]
        parameters = sorted(options + named, key=lambda each: each.kind)
        vars(function)["__signature__"] = plain.replace(parameters=parameters)
        return function
