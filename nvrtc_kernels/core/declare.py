"""Declares a field of a spec or a config: its default, its parser, and its flag in the command."""

from collections.abc import Callable, Sequence
from dataclasses import field, fields
from functools import partial
from typing import Any, Literal

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import MAX_EXTENT, parse_extent
from nvrtc_kernels.core.fields import (
    parse_choice,
    parse_count,
    parse_counts,
    parse_flag,
    parse_supported_dtype,
    settle,
)

# How a value is written, on a command line or in a framework's schema.
ValueType = Literal[
    "bool", "int", "float", "str", "dtype", "dtypes", "extent", "count", "sizes", "inputs", "array",
    "mask", "window", "seed", "fields",
]  # fmt: skip
TABLES = ("inputs", "fields")  # which a spec holds as sorted pairs

Parser = Callable[[Any, str], Any]  # from a value and its field's name, to its normal form


def value(
    type: ValueType, help: str, default: Any = None, parse: Parser | None = None, **flag: Any
) -> Any:
    """`flag` may give the command an `alias`, an `if_omitted` value, or a field it `turns_on`."""
    return field(default=default, metadata={"type": type, "help": help, "parse": parse, **flag})


def switch(help: str, default: bool | None = False) -> Any:
    return value("bool", help, default, parse_flag)


def choice(choices: Sequence[str], help: str, default: str | None = None) -> Any:
    parse = partial(parse_choice, choices=choices)
    return value("str", f"{help} One of: {', '.join(choices)}.", default, parse)


def dtype(supported: Sequence[DType], help: str, default: str | None = None) -> Any:
    def parse(given: Any, name: str) -> str:
        return parse_supported_dtype(given, name, supported).name

    return value("dtype", f"{help} One of: {', '.join(map(str, supported))}.", default, parse)


def extent(help: str, default: int | None = None, limit: int = MAX_EXTENT, **flag: Any) -> Any:
    parse = partial(parse_extent, limit=limit)
    return value("extent", f"{help} As 512, 1..4096 or any.", default, parse, limit=limit, **flag)


def count(help: str, least: int = 1) -> Any:
    return value("count", help, None, _unless_auto(partial(parse_count, least=least)))


def sizes(lengths: Sequence[int], help: str) -> Any:
    return value("sizes", help, None, _unless_auto(partial(parse_counts, lengths=lengths)))


def parse_fields(frozen: Any) -> None:
    """Stores each field's normal form. A default is one already."""
    for each in fields(frozen):
        given, parse = getattr(frozen, each.name), each.metadata.get("parse")
        if parse and given is not each.default:
            settle(frozen, **{each.name: parse(given, each.name)})


def _unless_auto(parse: Parser) -> Parser:
    def parse_or_unset(given: Any, name: str) -> Any:
        is_auto = isinstance(given, str) and given.strip().lower() == "auto"
        return None if is_auto else parse(given, name)

    return parse_or_unset
