"""Reads and writes a manifest: a TOML file of the specs that a program uses."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from nvrtc_kernels.core.errors import Error, SpecError, UnsupportedError
from nvrtc_kernels.core.manifest_text import MOST_BYTES, parse_manifest
from nvrtc_kernels.core.spec import OPERATORS, Spec, manifest_heading, require_known_keys
from nvrtc_kernels.jit.bundle import open_bundle

MOST_SPECS = 100_000
_ZIP_MARK = b"PK\3\4"

Table = dict[str, Any]


@dataclass
class Manifest:
    targets: list[Any] = field(default_factory=list)
    entries: list[tuple[Spec, Any]] = field(default_factory=list)  # each with its config
    unsupported: list[tuple[str, Error]] = field(default_factory=list)  # valid, but with no kernel
    tuning: dict[str, bytes] = field(default_factory=dict)  # if it came from a bundle


def read_manifest(path: Path) -> Manifest:
    """From a file of its own, or from a bundle."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if not content.startswith(_ZIP_MARK):
            return _interpret(parse_manifest(content))
        bundle = open_bundle(path)
        return replace(_interpret(parse_manifest(bundle.manifest())), tuning=bundle.tuning)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}. Give the path of a manifest.") from None
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None


def manifest_text(entries: list[tuple[Spec, Any]], targets: list[str]) -> str:
    tables = (f"\n{spec._manifest_entry(config)}\n" for spec, config in dict.fromkeys(entries))
    return manifest_heading(targets) + "".join(tables)


def _interpret(document: Table) -> Manifest:
    require_known_keys(document, ["format", "target", *OPERATORS], "A manifest")
    tables = [
        (f"[[{operator}]] number {number}", OPERATORS[operator], table)
        for operator in filter(OPERATORS.__contains__, document)
        for number, table in enumerate(_listed(document[operator]), start=1)
    ]
    if not tables:
        raise SpecError(
            f"It has no specs. Add a table: {', '.join(f'[[{x}]]' for x in OPERATORS)}."
        )
    for where, spec_type, table in tables:
        _check_keys(where, spec_type, table)
    count = sum(prod(len(_listed(value)) for value in table.values()) for _, _, table in tables)
    if count > MOST_SPECS:
        raise SpecError(
            f"Its lists multiply out to {count:,} specs, and {MOST_SPECS:,} is the limit. "
            'Use ranges, such as m = "1..4096", which need no more kernels.'
        )

    manifest = Manifest(_listed(document.get("target", [])))
    for where, spec_type, table in tables:
        for values in _multiply_out(table):
            try:
                config = values.pop("config", None)
                config = None if config is None else spec_type._config_from_table(config)
                manifest.entries.append((spec_type._from_table(values), config))
            except UnsupportedError as error:
                manifest.unsupported.append((f"{where}, with {values}", error))
            except SpecError as error:
                raise SpecError(f"{where}: {error}") from None
    return manifest


def _check_keys(where: str, spec_type: type[Spec], table: object) -> None:
    if not isinstance(table, dict):
        raise SpecError(
            f"{spec_type._operator} is {table!r}. Start a table with {where.split()[0]}."
        )
    for key in {"format", "target"} & set(table):
        raise SpecError(f"{key} stands inside {where}. Move it above the first table.")
    require_known_keys(table, [*(each.name for each in fields(spec_type)), "config"], where)
    for key, value in table.items():
        if value == []:
            raise SpecError(f"{where} has an empty list for {key}. Give a value, or leave it out.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _multiply_out(table: Table) -> Iterator[Table]:
    for values in product(*map(_listed, table.values())):
        yield dict(zip(table, values, strict=True))
