"""Makes a declared field into a flag, and that flag's text into the field's value."""

import re
from dataclasses import MISSING, Field
from inspect import Parameter
from typing import Annotated, Any

from typer import Option

from nvrtc_kernels.core.declare import TABLES
from nvrtc_kernels.core.errors import SpecError

_PYTHON_TYPES = {"bool": bool, "int": int, "float": float, **dict.fromkeys(TABLES, list[str])}


def flag_of(name: str, field: Field[Any]) -> Parameter:
    """It is None unless it is given, so that the field's own default holds."""
    kind, usual = field.metadata["type"], field.metadata.get("if_omitted")
    spelling = "--input" if kind == "inputs" else f"--{name.replace('_', '-')}"
    if kind == "bool" and field.default is None:  # unset, it is chosen
        spelling += f"/--no-{spelling[2:]}"
    option = Option(
        *filter(None, (spelling, field.metadata.get("alias"))),
        help=field.metadata["help"],
        show_default=str(field.default) if field.default and field.default is not MISSING else True,
    )
    annotation = Annotated[_PYTHON_TYPES.get(kind, str) | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=usual, annotation=annotation)


def read_flag(name: str, field: Field[Any], given: Any) -> Any:
    kind, flag = field.metadata["type"], f"--{name.replace('_', '-')}"
    if kind == "inputs":
        return _table(given, "--input", "bias=bf16[n]")
    if kind == "fields":
        return {name: _plain(x) for name, x in _table(given, flag, "weights=int4").items()}
    if kind not in ("count", "sizes") or given.lower() == "auto":
        return given
    if kind == "count":
        if not re.fullmatch(r"[0-9]{1,9}", given.strip()):
            raise SpecError(f"{flag} is {given!r}. Give a whole number, or auto.")
        return int(given)
    if not re.fullmatch(r"[0-9]{1,9}( *[xX,] *[0-9]{1,9})+", given.strip()):
        raise SpecError(f"{flag} is {given!r}. Give whole numbers joined by x, such as 2x1.")
    return tuple(map(int, re.findall(r"[0-9]+", given)))


def _table(flags: list[str], option: str, example: str) -> dict[str, str]:
    declared: dict[str, str] = {}
    for flag in flags:
        name, equals, kind = (part.strip() for part in flag.partition("="))
        if not equals or name in declared:
            raise SpecError(f"{option} is {flag!r}. Give each name once, as {example!r}.")
        declared[name] = kind
    return declared


def _plain(text: str) -> Any:
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
