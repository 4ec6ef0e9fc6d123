"""Replaces a mask tensor by the expression that the graph computes it with.

Under torch.compile, Transformers builds a mask of B x Sq x Skv, even one that is just causal.
"""

from functools import reduce
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from nvrtc_kernels.core.expressions.tree import (
    Applied,
    Expression,
    Kind,
    apply,
    constant,
    count_uses,
)
from nvrtc_kernels.core.expressions.unparse import unparse
from nvrtc_kernels.interop.torch.attention_operators import backward, forward
from nvrtc_kernels.interop.torch.backend.building import rehearse
from nvrtc_kernels.interop.torch.backend.indexing import COORDINATES, Elements, Index
from nvrtc_kernels.interop.torch.backend.nodes import Left, may_mutate, tensor_of

_I, _J = COORDINATES["i"], COORDINATES["j"]
_CAUSAL = apply("<=", _J, _I), apply(">=", _I, _J)
# With any of these, an expression's coordinates or names might not be the tensor's.
_OTHERS = ("offsets_q", "page_table", "seq_len_q", "seq_len_kv", "start_kv", "inputs_names")


def translate_masks(graph: Graph) -> None:
    for function in (forward, backward):
        for node in graph.find_nodes(op="call_function", target=function.operator):
            named, before = dict(zip(function.names, node.args, strict=True)), node.args
            if named["mask_tensor"] is None or any(named[name] for name in _OTHERS):
                continue
            try:
                node.args = tuple((named | _as_expression(named)).values())
                rehearse(function, node)
                node.meta.pop("eager_input_vals", None)  # by which Inductor would cut the new lists
            except Left:
                node.args = before
    graph.eliminate_dead_code()


def _as_expression(named: dict[str, Any]) -> dict[str, Any]:
    device = tensor_of(named["operands"][0]).device

    def may_read(node: Node, index: Index) -> bool:
        is_here = getattr(node.meta["val"], "device", device) == device
        return is_here and not _is_updated(node) and not {_I, _J} <= count_uses(index).keys()

    if tensor_of(named["operands"][0]).dim() != 4:
        raise Left("it is not batched")
    elements = Elements({}, may_read, "x")
    conditions = _conditions(elements.at(named["mask_tensor"], tuple(COORDINATES.values())))
    changes: dict[str, Any] = {"mask_tensor": None}
    if named["align"] == "top_left" and any(each in _CAUSAL for each in conditions):
        conditions, changes["causal"] = [x for x in conditions if x not in _CAUSAL], True
    if not conditions:
        return changes
    mask = reduce(lambda x, y: apply("&", x, y), conditions)
    inputs = elements.inputs_of(mask)
    tensors = {name: x for name, x in inputs.items() if isinstance(x.meta["val"], Tensor)}
    numbers = {name: x for name, x in inputs.items() if name not in tensors}
    return changes | {
        "mask_text": unparse([mask])[0],
        "inputs_tensors": list(tensors.values()),
        "inputs_numbers": list(numbers.values()),
        "inputs_names": " ".join([*tensors, *numbers]),
    }


def _is_updated(node: Node) -> bool:
    """In place, so that the backward pass would read other values than the forward pass did."""
    is_view = getattr(node.target, "is_view", False)
    is_target = any(may_mutate(user) and user.args[0] is node for user in node.users)
    return is_target or (is_view and _is_updated(node.args[0]))


def _conditions(mask: Expression) -> list[Expression]:
    """That must all hold."""
    match mask:
        case Applied("&", (first, second), Kind.BOOL):
            return _conditions(first) + _conditions(second)
    return [] if mask == constant(True) else [mask]
