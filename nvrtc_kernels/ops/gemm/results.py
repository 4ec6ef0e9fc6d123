"""What an epilogue's results are: how many, which of them are reductions, and in what dtypes."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nvrtc_kernels.core.dtypes import (
    BF16,
    FP8,
    FP64,
    INT8,
    INT32,
    WIDE_FLOATS,
    DType,
    parse_dtype,
)
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.text import Text, read_text
from nvrtc_kernels.core.fields import parse_supported_dtype

MOST_RESULTS = 8
RESULTS = ("out", *(f"out[{i}]" for i in range(1, MOST_RESULTS)))  # their names in a call


class Reduction(NamedTuple):
    operation: str  # "sum" or "max"
    coordinate: str  # that it removes: "m" or "n"

    def __str__(self) -> str:
        return "_".join(self)

    @property
    def axis(self) -> int:
        return -2 if self.coordinate == "m" else -1


REDUCTIONS = {str(x): x for x in (Reduction(op, axis) for op in ("sum", "max") for axis in "mn")}


class Parts(NamedTuple):
    """An epilogue, taken apart into its results."""

    text: Text
    expressions: tuple[ast.expr, ...]  # each without its reduction
    reductions: tuple[Reduction | None, ...]

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.text.syntax, ast.Tuple)

    @property
    def texts(self) -> list[str]:
        """Of the results, each with its reduction."""
        syntax = self.text.syntax
        return list(map(ast.unparse, syntax.elts if isinstance(syntax, ast.Tuple) else [syntax]))

    @property
    def names(self) -> dict[str, Reduction | None]:
        return dict(zip(RESULTS, self.reductions, strict=False))

    @property
    def matrices(self) -> list[str]:
        return [name for name, reduction in self.names.items() if not reduction]

    def reduces(self, coordinate: str) -> bool:
        return any(each and each.coordinate == coordinate for each in self.reductions)


def parts_of(epilogue: object) -> Parts:
    return _parts_of(read_text("acc" if epilogue is None else epilogue, "epilogue"))


@lru_cache(maxsize=1024)
def _parts_of(text: Text) -> Parts:
    given = text.syntax.elts if isinstance(text.syntax, ast.Tuple) else [text.syntax]
    if not 0 < len(given) <= MOST_RESULTS:
        raise text.error(text.syntax, f"It has {len(given)} results. Give 1 to {MOST_RESULTS}.")
    expressions, reductions = [], []
    for node in given:
        if reduction := _reduction_in(node):
            assert isinstance(node, ast.Call)
            if len(node.args) != 1 or node.keywords:
                raise text.error(node, f"Give {reduction} one argument, by position.")
            node = node.args[0]
        for inner in ast.walk(node):
            if isinstance(inner, ast.Call) and _reduction_in(inner):
                raise text.error(inner, "A reduction must be outermost. Give it its own result.")
        expressions.append(node)
        reductions.append(reduction)
    return Parts(text, tuple(expressions), tuple(reductions))


def _reduction_in(node: ast.AST) -> Reduction | None:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return REDUCTIONS.get(name)
    return None


def result_dtype(operand: DType) -> DType:
    """Unless the caller chooses another."""
    return BF16 if operand in FP8 else INT32 if operand is INT8 else operand


def chosen_dtypes(out_dtype: Any, parts: Parts) -> Sequence[Any]:
    """For each result, the dtype that `out_dtype` gives it, or None."""
    count = len(parts.reductions)
    if not isinstance(out_dtype, tuple | list):
        return [None if each and parts.matrices else out_dtype for each in parts.reductions]
    if len(out_dtype) != count:
        raise SpecError(
            f"out_dtype has {len(out_dtype)} entries, but the epilogue has {count} results. Give "
            "one for each, or None for its default."
        )
    return out_dtype


def result_dtypes(out_dtype: Any, parts: Parts, operand: DType) -> tuple[DType, ...]:
    dtypes = []
    for given, reduction in zip(chosen_dtypes(out_dtype, parts), parts.reductions, strict=True):
        if not reduction:
            dtypes.append(parse_dtype(given or result_dtype(operand).name, "out_dtype"))
        else:
            name, field = given or ("fp64" if operand is FP64 else "fp32"), f"{reduction}'s dtype"
            dtypes.append(parse_supported_dtype(name, field, WIDE_FLOATS))
    return tuple(dtypes)
