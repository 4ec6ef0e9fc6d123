"""Differentiates an epilogue. Its gradients are more epilogues, for a GEMM whose K is 0.

Those call the forward epilogue's inputs x0, x1 and so on, its results' gradients d0, d1 and so on,
and its pre-activations z0 and z1.
"""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import FP32
from nvrtc_kernels.core.expressions.derivative import chain_rule
from nvrtc_kernels.core.expressions.inputs import MOST_INPUTS, InputType
from nvrtc_kernels.core.expressions.parse import parse
from nvrtc_kernels.core.expressions.simplify import simplified
from nvrtc_kernels.core.expressions.tree import (
    Element,
    Expression,
    Kind,
    Variable,
    apply,
    convert,
    count_uses,
    substitute,
    with_children,
)
from nvrtc_kernels.core.expressions.unparse import unparse
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES, PAIR, acc_names, names_of
from nvrtc_kernels.ops.gemm.results import MOST_RESULTS, Reduction, parts_of

Inputs = tuple[tuple[str, InputType], ...]  # in the order that numbers them


class Term(NamedTuple):
    """A result to compute."""

    tree: Expression
    reduction: Reduction | None = None


class Differentiated:
    """A tensor among `inputs` needs only its dtype, and no axes."""

    def __init__(self, epilogue: str | None, inputs: Inputs, is_grouped: bool) -> None:
        self.parts, self._is_grouped = parts_of(epilogue), is_grouped
        text, accs = self.parts.text, acc_names(self.parts.text)
        sums = [_preactivation(text.syntax, name) for name in accs]
        self.preactivations = list(map(ast.unparse, sums))
        count, every = len(self.parts.expressions), (*self.parts.expressions, *sums)
        formula = parse(text, names_of(text, FP32), dict(inputs), parts=every)
        numbers = {name: f"x{i}" for i, (name, _) in enumerate(inputs)}
        names = {use.param: numbers[use.name] for use in formula.uses}
        trees = [_renamed(tree, names) for tree in formula.trees]
        self.trees = [convert(tree, Kind.FLOAT) for tree in trees[:count]]
        self._saved: dict[Expression, Expression] = {
            tree: Variable(f"z{i}", Kind.FLOAT) for i, tree in enumerate(trees[count:])
        }
        self.gradient, self.reads_of = cache(self._gradient), cache(self._reads_of)
        self.accs = [Variable(name, Kind.FLOAT) for name in accs]

    @property
    def has_maximum(self) -> bool:
        return any(each and each.operation == "max" for each in self.parts.reductions)

    @cached_property
    def results_to_save(self) -> list[int | None]:
        """For each pre-activation, the matrix among the results that is just that."""
        results = zip(self.trees, self.parts.reductions, strict=True)
        places = {tree: i for i, (tree, reduction) in enumerate(results) if not reduction}
        return [places.get(tree) for tree in self._saved]

    def _reads_of(self, name: str) -> list[Expression]:
        """The distinct ways in which the epilogue reads an input: bare, or at some indices."""
        return [x for x in count_uses(self.trees) if _name_of(x) == name]

    def _gradient(self, leaf: Expression, given: Collection[int]) -> Expression | None:
        """Element by element, from the gradients of the results that are `given`.

        A maximum's is shared among the elements that reach it. It reads the inputs `top` and
        `ties`, with that result's number.
        """
        terms = []
        for i in given:
            share = self._of_line(f"d{i}", i)
            if self._is_maximum(i):
                share = apply("/", share, self._of_line(f"ties{i}", i))
                share = apply("where", self._is_top(i), share, 0.0)
            terms.append((self.trees[i], share))
        found = chain_rule(terms, leaf)
        return found and self.from_saved(found)

    def maxima(self, given: Collection[int]) -> dict[int, tuple[Term, Term]]:
        """For each that is given, what computes its `top`, and then its `ties`."""
        return {
            i: (
                Term(self.from_saved(self.trees[i]), reduction),
                Term(self.from_saved(self._is_top(i)), reduction._replace(operation="sum")),
            )
            for i, reduction in enumerate(self.parts.reductions)
            if reduction and i in given and self._is_maximum(i)
        }

    def from_saved(self, tree: Expression) -> Expression:
        return substitute(tree, self._saved)

    def _is_maximum(self, i: int) -> bool:
        reduction = self.parts.reductions[i]
        return reduction is not None and reduction.operation == "max"

    def _is_top(self, i: int) -> Expression:
        return apply("==", self.trees[i], self._of_line(f"top{i}", i))

    def _of_line(self, name: str, i: int) -> Expression:
        """An input with the shape of a result. A group's own must be indexed."""
        reduction = self.parts.reductions[i]
        if self._is_grouped and reduction and reduction.coordinate == "m":
            return Element(name, FP32, (Variable("g", Kind.INT), Variable("n", Kind.INT)))
        return Variable(name, Kind.FLOAT)


differentiated = lru_cache(maxsize=256)(Differentiated)


def names_in(trees: Sequence[Expression]) -> list[str]:
    """Of the inputs that they read."""
    names = dict.fromkeys(map(_name_of, count_uses(trees)))
    return [name for name in names if name and name not in COORDINATES]


@lru_cache(maxsize=256)
def epilogues_for(terms: tuple[Term, ...], is_exact: bool) -> list[tuple[str, list[str], int]]:
    """As few as the limits allow. Each comes with its inputs' names, and its number of results."""
    found = []
    for batch in _batches(terms):
        trees = [each.tree for each in batch]
        texts = zip(unparse(trees if is_exact else simplified(trees)), batch, strict=True)
        results = (f"{x.reduction}({text})" if x.reduction else text for text, x in texts)
        found.append((", ".join(results) + ",", names_in(trees), len(batch)))
    return found


def _batches(terms: Sequence[Term]) -> Iterator[list[Term]]:
    batch: list[Term] = []
    for term in terms:
        names = names_in([each.tree for each in (*batch, term)])
        if batch and (len(batch) == MOST_RESULTS or len(names) > MOST_INPUTS):
            yield batch
            batch = []
        batch.append(term)
    yield from filter(None, [batch])


def _name_of(node: Expression) -> str | None:
    return node.cpp if isinstance(node, Variable) else getattr(node, "param", None)


def _renamed(node: Expression, names: dict[str, str]) -> Expression:
    match node:
        case Variable() if node.cpp not in COORDINATES:
            return Variable(names.get(node.cpp.removeprefix("p."), node.cpp), node.kind)
        case Element(is_bare=True):
            return Variable(names[node.param], node.kind)
        case Element():
            node = replace(node, param=names[node.param])
    return with_children(node, lambda child: _renamed(child, names))


def _preactivation(syntax: ast.expr, acc: str) -> ast.expr:
    """`acc` with whatever is always added to it first. Saved so, it keeps its sign when rounded."""
    parents = {child: node for node in ast.walk(syntax) for child in ast.iter_child_nodes(node)}
    assigned = {node.target.id for node in ast.walk(syntax) if isinstance(node, ast.NamedExpr)}

    def is_sum_with_inputs(node: ast.AST | None) -> bool:
        if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add | ast.Sub):
            return False
        names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        return sum(name in ("acc", *PAIR, *assigned) for name in names) == 1

    found: dict[str, ast.expr] = {}
    for node in ast.walk(syntax):
        if isinstance(node, ast.Name) and node.id == acc:
            while is_sum_with_inputs(parent := parents.get(node)):
                assert parent
                node = parent
            assert isinstance(node, ast.expr)
            found[ast.dump(node)] = node
    return next(iter(found.values())) if len(found) == 1 else ast.Name(acc)
