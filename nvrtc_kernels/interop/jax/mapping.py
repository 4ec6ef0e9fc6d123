"""The rule for `vmap`. The mapped axis joins a call's batch, or else each entry takes a call."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax.numpy as jnp

from nvrtc_kernels.core.scaled import Scaled, scale_name
from nvrtc_kernels.interop.jax.batch import Batch, Expressions, Results
from nvrtc_kernels.interop.jax.gemm_framework import JAX
from nvrtc_kernels.interop.jax.request import Request
from nvrtc_kernels.interop.operands import shape_of, with_unit_axis
from nvrtc_kernels.ops.attention.options import LENGTHS
from nvrtc_kernels.ops.attention.problem import ARRAY_AXES
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.shapes import matrix_shape
from nvrtc_kernels.ops.gemm.vectors import missing_axes
from nvrtc_kernels.ops.moe.options import each_of


def map_over(operands: Sequence[Any], axes: Sequence[Any], *, request: Request) -> tuple[Any, Any]:
    batch = Batch(request, operands, axes)
    fold = _FOLDS.get(request.operator)
    results = (fold(batch) if fold else None) or batch.one_by_one()
    pairs = zip(results, batch.results, strict=True)
    return [x.reshape(batch.size, *entry.shape) for x, entry in pairs], [0] * len(results)


def _fold_gemm(batch: Batch) -> Results | None:
    """The mapped axis becomes the first batch axis, once any vectors are matrices."""
    a, b = batch.given["a"], each_of(batch.given["b"])
    shapes = shape_of(a), shape_of(b[0])
    whole, ranks = matrix_shape(*shapes, None)[1], (len(shapes[0]), len(shapes[1]))
    epilogue = Expressions(batch, ["epilogue"], "g", prod(whole[:-2]))
    if not epilogue.can_fold() or _has_tiled_scales(a, *b):
        return None
    missing = dict.fromkeys(("c", *epilogue.bare), missing_axes(*ranks))
    missing |= {"a": [-2] * (ranks[0] == 1)} | dict.fromkeys(WEIGHTS, [-1] * (ranks[1] == 1))
    # An operand has the axis if its scale or its partner does. At least one of a and b has it.
    stacked = set(filter(batch.is_mapped, batch.names))
    of_a, of_b = _parts_of(batch, ["a"]), _parts_of(batch, WEIGHTS)
    if stacked & of_a or not stacked & of_b:
        stacked |= of_a
    if stacked & of_b:
        stacked |= of_b
    for name in batch.names_but(epilogue.indexed):
        x, rank = batch.stack(name) if name in stacked else batch[name], len(batch.shape(name))
        for axis in missing.get(name, ()):
            x, rank = (with_unit_axis(x, axis), rank + 1) if rank >= -1 - axis else (x, rank)
        batch[name] = jnp.expand_dims(x, range(1, 1 + len(whole) - rank)) if name in stacked else x
    return batch.as_one(**epilogue.rewritten())


def _fold_attention(batch: Batch) -> Results | None:
    """For the backward call too. Dropout and amax would change with the batch."""
    given, count = batch.given, batch.shape("q")[0]
    expressions = Expressions(batch, ["score", "mask"], "b", count)
    pools = _parts_of(batch, ["k", "v"] if "page_table" in batch.names else [])
    if given["offsets"] or given.get("dropout") or given.get("return_amax"):
        return None
    if not expressions.can_fold() or _has_tiled_scales(*map(given.get, "qkv")):
        return None
    if any(map(batch.is_mapped, [*pools, "seed"])):
        return None

    wanted, unfolded = given.get("wrt", ()), {}
    ranks = {"page_table": 2, "stats": 3, "dstats": 3} | {x: len(y) for x, y in ARRAY_AXES.items()}
    for name in batch.names_but({*expressions.indexed, *pools, "seed"}):
        shape = batch.shape(name)
        shape = (
            (prod(shape),) if name in LENGTHS else (1,) * (ranks.get(name, 4) - len(shape)) + shape
        )
        is_whole = name in ("q", "k", "v", "o", "do", "stats", "dstats", "page_table", *wanted)
        if is_whole or shape[0] != 1 or batch.is_mapped(name):
            unfolded[name] = batch.size, *shape
            x = batch.stack(name).reshape(unfolded[name])
            x = jnp.broadcast_to(x, (batch.size, count, *shape[1:]))
            batch[name] = x.reshape(batch.size * count, *shape[1:])
    results = batch.as_one(**expressions.rewritten(wanted))
    for i, name in enumerate(wanted):
        if name in unfolded:
            x = results[i].reshape(batch.size, count, *unfolded[name][2:])
            results[i] = JAX.sum_to(x, unfolded[name])
    return results


def _fold_moe(batch: Batch) -> Results | None:
    """With one set of experts, the entries' tokens are simply more tokens."""
    of_tokens = "x", "experts", "weights"
    if batch.results[1:] or any(map(batch.is_mapped, batch.names_but(of_tokens))):
        return None
    for name in of_tokens:
        tokens, width = batch.shape(name)
        batch[name] = batch.stack(name).reshape(batch.size * tokens, width)
    return batch.as_one()


def _parts_of(batch: Batch, operands: Sequence[str]) -> set[str]:
    """The names of their data and their scales."""
    return {*operands, *map(scale_name, operands)}.intersection(batch.names)


def _has_tiled_scales(*operands: Any) -> bool:
    return any(isinstance(x, Scaled) and x.layout != "plain" for x in operands)


_FOLDS: dict[str, Callable[[Batch], Results | None]] = {
    "gemm": _fold_gemm,
    "attention": _fold_attention,
    "attention_backward": _fold_attention,
    "moe": _fold_moe,
}
