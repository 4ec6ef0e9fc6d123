"""Says how DTensor may shard our operators. It gathers any other placement first."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.interop.torch.attention_operators import (
    backward,
    differentiable_tensors,
    forward,
    result_names,
)
from nvrtc_kernels.interop.torch.autograd import Differentiable, Named, Place, places_of
from nvrtc_kernels.ops.attention.options import LENGTHS
from nvrtc_kernels.ops.attention.problem import ARRAY_AXES

Strategy = tuple[list[Any], list[Any]]  # the placements of the results, and of the tensors given

# The coordinates that each of these broadcasts along.
_AXES = ARRAY_AXES | {"mask_tensor": "bhij"}


def _linear(x: Any, weight: Any, bias: Any) -> list[Strategy]:
    """Whole, by rows, by output features, or by input features."""
    whole, is_row = Replicate(), bias is not None and bias.ndim == 1
    ways = [
        (whole, whole, whole, whole),
        (Shard(0), Shard(0), whole, whole if is_row else Shard(0)),
        (Shard(1), whole, Shard(0), Shard(0 if is_row else 1)),
        (Partial(), Shard(1), Shard(1), Partial()),
    ]
    return [([y], [of_x, of_w, None if bias is None else of_b]) for y, of_x, of_w, of_b in ways]


def _attention(function: Differentiable, *arguments: Any) -> list[Strategy]:
    named = dict(zip(function.names, arguments, strict=True))
    named |= {name: list(x) for name, x in named.items() if isinstance(x, tuple)}
    tensors = {place: x for place, x in places_of(named) if hasattr(x, "placements")}
    strategies = []
    for coordinate in (None, *_free_coordinates(named)):
        given = {
            place: _placement(named, place, x.shape, coordinate) for place, x in tensors.items()
        }
        if function is forward:
            results = [given["operands", 0], _placement(named, ("stats", None), (), coordinate)]
        else:
            places = {name: place for name, (place, _) in differentiable_tensors(named).items()}
            results = [given[places[x]] if x else None for x in result_names(named["wrt"])]
            # Each shard has only its own share of the gradient of what they all read.
            results = [
                Partial() if coordinate and x == Replicate() else x or Replicate() for x in results
            ]
        strategies.append((results, list(given.values())))
    return strategies


def _free_coordinates(named: Named) -> list[str]:
    """Each shard counts b and h from 0, so nothing that is sharded may depend on their values."""
    if named["dropout"] or named["scales"] or named["inputs_tensors"] or named["page_table"]:
        return []
    texts = {"score": named["score"], "mask": named["mask_text"]}
    used = {name for field, text in texts.items() if text for name in read_text(text, field).uses()}
    free = ["b"] if "b" not in used and named["offsets_q"] is None else []

    # Each shard needs whole groups of heads, however many of the mesh's axes come to cut them.
    q, k, v = named["operands"]
    sizes = zip(q.mesh.shape, q.placements, k.placements, v.placements, strict=True)
    shards = prod(size for size, *given in sizes if not free or set(given) != {Shard(0)})
    counts = {each.shape[1] for each in (q, k, v)}
    is_even = len(counts) == 1 or all(count % shards == 0 for count in counts)
    return free + ["h"] * ("h" not in used and is_even)


def _placement(named: Named, place: Place, shape: Any, coordinate: str | None) -> Any:
    name, is_varlen = place[0], named["offsets_q"] is not None
    if coordinate is None or name in ("offsets_q", "offsets_kv", "seed_tensor"):
        return Replicate()
    if name in LENGTHS:
        return Shard(0) if coordinate == "b" and prod(shape) > 1 else Replicate()
    if name in _AXES:
        axis = _AXES[name].index(coordinate) - len(_AXES[name]) + len(shape)
        return Shard(axis) if axis >= 0 and shape[axis] > 1 else Replicate()
    return Shard(0 if coordinate == "b" or (is_varlen and name.endswith("stats")) else 1)


def register() -> None:
    register_sharding(torch.ops.nvrtc_kernels.linear.default)(_linear)
    for function in (forward, backward):
        register_sharding(function.operator)(partial(_attention, function))
