"""A call under `vmap`: its operands, and its expressions as they read in a larger batch."""

import ast
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nvrtc_kernels.core.expressions.inputs import MOST_AXES, argument_name, identifier
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.interop.jax.primitive import apply, primitive, result_types
from nvrtc_kernels.interop.jax.request import Request

Results = list[jax.Array]


class Batch:
    """A call's operands, which a fold replaces one by one. The mapped axis comes first."""

    def __init__(self, request: Request, operands: Sequence[Any], axes: Sequence[Any]) -> None:
        self._request, self._places = request, request.places(len(operands))
        self._mapped = [i for i, axis in enumerate(axes) if axis is not None]
        pairs = zip(operands, axes, strict=True)
        self._operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        self.size: int = self._operands[self._mapped[0]].shape[0]
        self._entries = [
            jax.core.ShapedArray(x.shape[1:] if i in self._mapped else x.shape, x.dtype)
            for i, x in enumerate(self._operands)
        ]
        self.results = result_types(request, *self._entries)
        self.names, self.given = list(self._places), request.restore(self._entries)

    def names_but(self, others: Container[str]) -> list[str]:
        """In a fixed order, so that JAX's persistent cache sees the same program each time."""
        return [name for name in self.names if name not in others]

    def is_mapped(self, name: str) -> bool:
        return self._places.get(name) in self._mapped

    def shape(self, name: str) -> Shape:
        """Of one entry."""
        return tuple(self._entries[self._places[name]].shape)

    def stack(self, name: str) -> jax.Array:
        """With the mapped axis, even if it had none."""
        return jnp.broadcast_to(self[name], (self.size, *self.shape(name)))

    def __getitem__(self, name: str) -> jax.Array:
        return self._operands[self._places[name]]

    def __setitem__(self, name: str, x: jax.Array) -> None:
        self._operands[self._places[name]] = x

    def as_one(self, **changes: Any) -> Results:
        arguments = self._request.restore(self._operands) | changes
        return apply(self._request.operator, arguments, self._request.heads_last)

    def one_by_one(self) -> Results:
        def call(entry: dict[int, jax.Array]) -> Any:
            operands = dict(enumerate(self._operands)) | entry
            return primitive.bind(*operands.values(), request=self._request)

        return list(jax.lax.map(call, {i: self._operands[i] for i in self._mapped}))


class Expressions(ast.NodeTransformer):
    """Rewrites a call's expressions for a batch in which each entry has `count` of `coordinate`."""

    def __init__(self, batch: Batch, fields: Sequence[str], coordinate: str, count: int) -> None:
        self._batch, self._coordinate, self._count = batch, coordinate, count
        given = {name: batch.given.get(name) for name in fields}
        self._texts = {name: read_text(x, name) for name, x in given.items() if isinstance(x, str)}
        inputs = {identifier(x): argument_name(x) for x in batch.given.get("inputs") or ()}
        self._arrays = {name: x for name, x in inputs.items() if x in batch.names}
        texts = self._texts.values()
        bare = [name for x in texts for name, (_, is_bare) in x.uses().items() if is_bare]
        nodes = (node for x in texts for node in ast.walk(x.syntax))
        indexed = [ast.unparse(x.value) for x in nodes if isinstance(x, ast.Subscript)]
        self.bare, self.indexed = (
            {self._arrays[name] for name in names if name in self._arrays}
            for names in (bare, indexed)
        )
        self._stacked: set[str] = set()

    def can_fold(self) -> bool:
        """An input that is read both ways would need two shapes."""
        ranks = (len(self._batch.shape(name)) for name in self.indexed)
        return not self.bare & self.indexed and all(rank < MOST_AXES for rank in ranks)

    def rewritten(self, wanted: Sequence[str] = ()) -> dict[str, str]:
        """An indexed input that is mapped, or that needs a gradient, gets one more index."""
        self._stacked = {x for x in self.indexed if self._batch.is_mapped(x) or x in wanted}
        for name in sorted(self._stacked):
            self._batch[name] = self._batch.stack(name)
        trees = {name: ast.parse(x.text, mode="eval") for name, x in self._texts.items()}
        return {name: ast.unparse(self.visit(tree)) for name, tree in trees.items()}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id != self._coordinate:
            return node
        return self._of_coordinate(ast.Mod()) if self._count != 1 else ast.Constant(0)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        name = self._arrays[ast.unparse(node.value)]
        given = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        # An axis of size 1 is broadcast only along the bare coordinate.
        indices = [
            ast.Constant(0) if size == 1 and ast.unparse(x) == self._coordinate else self.visit(x)
            for x, size in zip(given, self._batch.shape(name), strict=True)
        ]
        entry = (
            self._of_coordinate(ast.FloorDiv()) if self._count != 1 else ast.Name(self._coordinate)
        )
        return ast.Subscript(node.value, ast.Tuple([entry] * (name in self._stacked) + indices))

    def _of_coordinate(self, operator: ast.operator) -> ast.expr:
        return ast.BinOp(ast.Name(self._coordinate), operator, ast.Constant(self._count))
