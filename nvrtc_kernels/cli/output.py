"""What the commands print, and how they end."""

import json
from enum import IntEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
JobsOption = Annotated[
    int | None, typer.Option(min=1, help="Compiling processes; else one for each core.")
]


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_GPU = 3
    INTERRUPTED = 130


def plain(text: str) -> Text:
    """Paths and users' words may hold markup or terminal escapes, which must stay text."""
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text))


def say(text: str = "", *, label: str = "") -> None:
    line = plain(text)
    line.highlight_regex(r"(?m)^\s*Passed\b", "green")
    line.highlight_regex(r"(?m)^\s*Failed\b", "bold red")
    Console(soft_wrap=True).print(Text.assemble((f"{label:<10}" if label else "", "bold"), line))


def complain(text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("Error: ", "bold red"), plain(text)))


def print_json(report: Any) -> None:
    # Strict parsers refuse a bare NaN or Infinity, so those become strings.
    strict = json.loads(json.dumps(report, default=str), parse_constant=str)
    print(json.dumps(strict, indent=2))


def finish(passed: bool) -> None:
    raise typer.Exit(Exit.PASSED if passed else Exit.FAILED)
