"""An expression as the user wrote it, and errors that point into it."""

import ast
import warnings
from dataclasses import dataclass
from functools import lru_cache

from nvrtc_kernels.core.errors import SpecError

MOST_CHARACTERS = 4096

_SHOWN = 36  # characters on each side of a fault


@dataclass(frozen=True)
class Text:
    field: str  # such as "epilogue"
    text: str  # one line
    syntax: ast.expr

    def error(self, node: ast.expr, problem: str) -> SpecError:
        # ast counts bytes.
        offsets = node.col_offset, node.end_col_offset
        start, end = (len(self.text.encode()[:offset].decode()) for offset in offsets)
        return _pointing(self.field, self.text, start, end, problem)

    def uses(self) -> dict[str, tuple[ast.Name, bool]]:
        """For each name, where it is used and whether it stands bare there. A bare use wins."""
        nodes = list(ast.walk(self.syntax))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        indexed = {node.value for node in nodes if isinstance(node, ast.Subscript)}
        names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
        ordered = sorted(names, key=lambda node: (node not in indexed, -node.col_offset))
        return {node.id: (node, node not in indexed) for node in ordered}


def read_text(given: object, field: str) -> Text:
    if not isinstance(given, str):
        raise SpecError(f"{field} is a {type(given).__name__}. Give an expression as a string.")
    if len(given) > MOST_CHARACTERS:
        problem = f"It has {len(given):,} characters, and {MOST_CHARACTERS:,} is the limit."
        raise _pointing(field, given, MOST_CHARACTERS, MOST_CHARACTERS + 1, problem)
    return _read(" ".join(given.split()), field)


@lru_cache(maxsize=1024)
def _read(text: str, field: str) -> Text:
    for place, character in enumerate(text):
        if character == "#" or not character.isprintable():
            raise _pointing(field, text, place, place + 1, f"Remove the character {character!r}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return Text(field, text, ast.parse(text, mode="eval").body)
    except SyntaxError as error:
        place = error.offset - 1 if error.offset else len(text)
        problem = f"It is not a Python expression: {error.msg}."
        raise _pointing(field, text, place, place + 1, problem) from None
    except (RecursionError, MemoryError):
        raise _pointing(field, text, 0, 1, "It is nested too deeply. Flatten it.") from None


def _pointing(field: str, text: str, start: int, end: int, problem: str) -> SpecError:
    first = max(start - _SHOWN, 0)
    shown = "".join(x if x.isprintable() else "?" for x in text[first : start + _SHOWN])
    marks = " " * (start - first) + "^" * max(min(end - start, _SHOWN), 1)
    return SpecError(f"{field}, at character {start + 1}: {problem}\n    {shown}\n    {marks}")
