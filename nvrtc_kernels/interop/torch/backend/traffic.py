"""Guesses what Inductor would do with a value: write it to memory, or read it in a fused kernel."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from nvrtc_kernels.interop.torch.backend.nodes import name_of

RESHAPES = ("reshape", "view", "_unsafe_view")

# Beside the pointwise operators, those that Inductor writes its own kernels for.
_GENERATED = {
    *(
        "convert_element_type",
        "_to_copy",
        "cat",
        "slice_scatter",
        "select_scatter",
        "copy_",
        "copy",
    ),
    *("sum", "mean", "amax", "amin", "max", "min", "any", "var_mean", "prepare_softmax_online"),
    *("embedding", "index", "index_put", "gather", "constant_pad_nd", "full", "iota"),
}


def is_generated(node: Node) -> bool:
    return name_of(node) in _GENERATED or torch.Tag.pointwise in getattr(node.target, "tags", ())


def readers(node: Node) -> Iterator[Node]:
    """Its users, seen through any views."""
    for user in node.users:
        is_view = name_of(user) in RESHAPES or getattr(user.target, "is_view", False)
        if is_view or user.target is operator.getitem:
            yield from readers(user)
        elif name_of(user) not in ("sym_size", "sym_stride", "sym_numel"):
            yield user


def is_stored(node: Node) -> bool:
    """Whether it is a graph's output, or the operand of a library's kernel."""
    return not all(map(is_generated, readers(node)))
