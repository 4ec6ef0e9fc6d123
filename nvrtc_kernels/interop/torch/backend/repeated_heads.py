"""Undoes the copy of K and V for each query head, which our kernels do not need.

Transformers makes one whenever attention has a mask. In decoding it costs more than attention.
"""

import torch
from torch.fx import Node

from nvrtc_kernels.interop.torch.backend import stand_ins
from nvrtc_kernels.interop.torch.backend.nodes import example_of, is_one, same


def find(k: Node, v: Node) -> dict[Node, Node]:
    """What each repeats. It is empty unless both repeat as many heads, and for one call alone."""
    of_k, of_v = (_source(each) if len(each.users) == 1 else None for each in (k, v))
    if of_k is None or of_v is None:
        return {}
    are_alike = same(example_of(of_k).shape[1:2], example_of(of_v).shape[1:2])
    return {k: of_k, v: of_v} if are_alike else {}


def undo(sources: dict[Node, Node]) -> None:
    for node, source in sources.items():
        node.op, node.target = "call_function", stand_ins.unrepeated
        node.args, node.kwargs = (source,), {}
        del node.meta["example_value"]


def _source(node: Node) -> Node | None:
    """Of shape (B, Hk, S, D), or with a 1 after Hk."""
    if node.target in ("repeat_interleave", torch.repeat_interleave):
        named = dict(zip(("input", "repeats", "dim"), node.args, strict=False)) | node.kwargs
        is_even = isinstance(named["repeats"], int) and named.get("dim") in (1, -3)
        return named["input"] if is_even else None
    if not (_is_method(node, "reshape") and _is_method(expanded := node.args[0], "expand")):
        return None
    source: Node = expanded.args[0]
    narrow, wide = example_of(source).shape, example_of(expanded).shape
    # With one head the result is a view, and so costs nothing.
    if len(wide) != 5 or is_one(wide[1]) or is_one(wide[2]):
        return None
    batch, heads, repeats, *rest = wide
    is_repeat = same(narrow, (batch, heads, 1, *rest))
    is_repeat &= same(example_of(node).shape, (batch, heads * repeats, *rest))
    return source if is_repeat else None


def _is_method(node: Node, name: str) -> bool:
    return bool(node.op == "call_method" and node.target == name)
