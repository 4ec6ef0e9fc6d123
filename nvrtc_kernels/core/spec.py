"""The protocol that every operator's spec meets.

Building, planning and checking are written once against it, and name no operator.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.declare import TABLES, parse_fields
from nvrtc_kernels.core.errors import SpecError, suggest
from nvrtc_kernels.core.extents import Extent, clamp, format_extent
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Keywords, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.scaled import ResultWrapper
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors

MANIFEST_FORMAT = 1

# The registry, which gives manifests their tables and the command its subcommands. A spec that
# names its `_operator` enters it, so an operator only has to be exported from the package.
OPERATORS: dict[str, type["Spec"]] = {}


@dataclass(frozen=True)
class Sample:
    """A problem to check: a spec with exact extents, and the function's keyword arguments."""

    label: str
    spec: "Spec"
    arguments: dict[str, Any]
    exact: bool = False  # every sum is exact, so the result must be too
    result_scale: NDArray[Any] | None = None  # makes `out` a Scaled


@dataclass(frozen=True)
class Reference:
    """What some rows of a result should hold.

    A row runs along the last axis, or is a single element if `values` has just one axis.
    """

    rows: NDArray[np.int64]  # counted through all the other axes
    values: NDArray[np.float64]
    tolerance: NDArray[np.float64]

    @classmethod
    def exactly(cls, result: NDArray[Any]) -> Self:
        width = result.shape[-1] if result.ndim and result.size else 1
        values = result.astype(np.float64).reshape(-1, width)
        return cls(np.arange(len(values)), values, np.zeros_like(values))


@dataclass(frozen=True)
class Spec(ABC):
    """A frozen, hashable value that holds all that decides which kernels can be used.

    The methods are for this package's own layers, hence the underscores.
    """

    _operator: ClassVar[str]  # the name of its manifest table, and of its `check` command
    _config_type: ClassVar[type]
    _keywords: ClassVar[Keywords] = Keywords()  # the options of its function
    _check_flags: ClassVar[Mapping[str, Field[Any]]] = {}  # the options of `_samples`
    _extents: ClassVar[tuple[str, ...]]  # the fields that may be ranges
    _layer_extents: ClassVar[tuple[str, ...]]  # those that the weights fix, and not the batch
    _in_place: ClassVar[frozenset[tuple[str, str]]] = frozenset()  # (operand, result) may be one
    _returns_tuple: ClassVar[bool] = False  # even of one result

    def __init_subclass__(cls) -> None:
        if "_operator" in vars(cls):
            OPERATORS[cls._operator] = cls

    def __post_init__(self) -> None:
        parse_fields(self)

    @classmethod
    @abstractmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        """The specs that a call of the function lies within, best first. Any size suits them."""

    @abstractmethod
    def _candidates(self, target: Target) -> list[Any]:
        """Complete configs, best first."""

    @abstractmethod
    def _variants(self, target: Target, config: Any) -> list[Variant]:
        """Every kernel that `_lower` can pick, for any alignment and any SM count."""

    @abstractmethod
    def _call(self, *args: Any, **kwargs: Any) -> Call:
        """Sorts the arguments of a plan's call."""

    @abstractmethod
    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        """Refuses a call outside this spec. Returns its results in order, as we would lay them."""

    @abstractmethod
    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        """Those of a call."""

    @abstractmethod
    def _typical_call(self) -> tuple[Tensors, Options]:
        """The tensors and options of a dense call, of the size at which candidates are ranked."""

    @abstractmethod
    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        """The steps of a call that `_results` accepted. Pure."""

    @abstractmethod
    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        """Problems within this spec, on NumPy operands. It also takes any `_check_flags`."""

    @abstractmethod
    def _reference(self, sample: Sample) -> dict[str, Reference]:
        """Each result in float64, with its tolerance. Shares no code with the lowering."""

    def _result_wrapper(self, options: Options) -> ResultWrapper | None:
        """If the first result is a `Scaled`, or `PackedWeights`."""
        return dict(options.scaled).get("out")

    @classmethod
    def _shared(cls, **fields: Any) -> Self:
        """Checking a spec's fields takes longer than lowering a call, so it is done once."""
        try:
            spec: Self = _construct(cls, **fields)
        except TypeError:  # a field is unhashable
            spec = cls(**fields)
        return spec

    def _layer(self, tensors: Tensors, options: Options) -> Self:
        """For this call's layer, at any batch size and length."""
        extents = self._extents_of(tensors, options)
        return self._with_extents({name: extents[name] for name in self._layer_extents})

    def _require_within(self, extents: Mapping[str, int]) -> None:
        for name, value in extents.items():
            if value > (limit := self.__dataclass_fields__[name].metadata.get("limit", value)):
                raise SpecError(f"{name} is {value}. Keep it between 0 and {limit:,}.")
            if clamp(value, extent := getattr(self, name)) != value:
                raise SpecError(
                    f"The operands have {name} = {value}, but the spec has "
                    f"{format_extent(extent)}. Widen the spec's {name}."
                )

    def _with_extents(self, extents: Mapping[str, Extent]) -> Self:
        return replace(self, **extents)

    def _widest(self) -> Self:
        return self._with_extents(dict.fromkeys(self._extents))

    def _allows(self, extents: Mapping[str, int]) -> bool:
        return all(clamp(value, getattr(self, name)) == value for name, value in extents.items())

    def _table(self) -> dict[str, Any]:
        """This spec as a manifest's table, without the fields that have their default."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {
            field.name: dict(value) if field.metadata["type"] in TABLES else _in_table(value)
            for field, value in values
            if value != field.default
        }

    @classmethod
    def _from_table(cls, table: Mapping[str, Any]) -> Self:
        known = {field.name: field for field in fields(cls)}
        require_known_keys(table, list(known), f"[[{cls._operator}]]")
        for key, field in known.items():
            if field.default is MISSING and key not in table:
                raise SpecError(f"[[{cls._operator}]] lacks the key {key!r}. Add it.")
        return cls(**table)

    def _manifest_entry(self, config: Any = None) -> str:
        table = self._table() | ({} if config is None else {"config": config_table(config)})
        return "\n".join((f"[[{self._operator}]]", *_toml_pairs(table)))

    def _summary(self, config: Any = None) -> str:
        """The manifest's entry, on one line."""
        heading, *lines = self._manifest_entry(config).split("\n")
        return f"{heading} {', '.join(lines)}".rstrip()

    @classmethod
    def _config_from_table(cls, table: object) -> Any:
        if not isinstance(table, Mapping):
            raise SpecError(f"config is {table!r}. Give a table, such as {{ stages = 4 }}.")
        require_known_keys(table, [field.name for field in fields(cls._config_type)], "config")
        return cls._config_type(**table)

    def _check_config(self, config: object) -> None:
        if config is not None and not isinstance(config, self._config_type):
            raise SpecError(f"config is {config!r}. Give None, or a {self._config_type.__name__}.")


@lru_cache(maxsize=1024, typed=True)
def _construct(spec_type: type, **fields: Any) -> Any:
    return spec_type(**fields)


def _in_table(value: Any) -> Any:
    if isinstance(value, tuple):
        return ",".join(value)  # a list would mean one spec for each
    return format_extent(value) if isinstance(value, range | None) else value


def _toml_pairs(table: Mapping[str, Any]) -> Iterator[str]:
    quoted = partial(json.dumps, ensure_ascii=False)
    for key, value in table.items():
        text = f"{{ {', '.join(_toml_pairs(value))} }}" if type(value) is dict else quoted(value)
        yield f"{key if key.isascii() else quoted(key)} = {text}"


def manifest_heading(targets: list[str]) -> str:
    return f"format = {MANIFEST_FORMAT}\ntarget = {json.dumps(targets)}\n"


def require_spec(spec: object) -> None:
    if not isinstance(spec, Spec):
        raise SpecError(f"spec is {spec!r}. Give a spec, such as a GemmSpec.")


def config_table(config: Any) -> dict[str, Any]:
    """The fields that are set."""
    return {name: value for name, value in vars(config).items() if value is not None}


def require_known_keys(table: Mapping[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise SpecError(f"{where} has no key {key!r}. {suggest(key, known)}")
