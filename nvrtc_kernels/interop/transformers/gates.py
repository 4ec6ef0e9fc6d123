"""Translates the activation of a Transformers experts module into an epilogue, by tracing it."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.expressions.tree import Expression, Kind, Variable, substitute
from nvrtc_kernels.core.expressions.unparse import unparse
from nvrtc_kernels.interop.torch.backend.nodes import Left, name_of
from nvrtc_kernels.interop.torch.backend.pointwise import translate
from nvrtc_kernels.ops.gemm.epilogue import PAIR
from nvrtc_kernels.ops.moe.options import CONCATENATED, INTERLEAVED

BIASES = "bias0", "bias1"  # the epilogue's inputs, if it has any

_WIDTH = 4
_HALVES = {CONCATENATED: ([0, 1], [2, 3]), INTERLEAVED: ([0, 2], [1, 3])}  # of that many columns
_CUTS = ("slice", "split", "split_with_sizes", "select", "unbind", "view", "_unsafe_view")


class Gate(NamedTuple):
    epilogue: str
    with_biases: str
    fused: str | None
    settings: tuple[tuple[str, Any], ...]  # the module's, when it was traced

    def holds_for(self, module: Any) -> bool:
        """Dynamo traces this, and so guards each setting."""
        return all([getattr(module, name) == value for name, value in self.settings])  # noqa: C419


def trace_gate(module: Any) -> Gate:
    activation = module._apply_gate if module.has_gate else module.act_fn
    halves = _HALVES[CONCATENATED if module.is_concatenated else INTERLEAVED]
    leaves = dict(zip(PAIR, halves, strict=True)) if module.has_gate else {"acc": [*range(_WIDTH)]}
    try:
        tree = _translate(activation, leaves)
    except (Left, RuntimeError) as reason:  # the second if it cannot be traced
        raise UnsupportedError(
            f"{type(module).__name__} has an activation that no epilogue can state: {reason}. "
            "Use another experts_implementation."
        ) from None
    biased: dict[Expression, Expression] = {
        Variable(name, Kind.FLOAT): Variable(f"({name} + {bias}[g, n])", Kind.FLOAT)
        for name, bias in zip(leaves, BIASES, strict=False)
    }
    settings = [
        (name, x) for name, x in vars(module).items() if type(x) in (int, float, type(None))
    ]
    settings += [("act_fn", module.act_fn)] if hasattr(module, "act_fn") else []
    return Gate(
        unparse([tree])[0],
        unparse([substitute(tree, biased)])[0],
        (CONCATENATED if module.is_concatenated else INTERLEAVED) if module.has_gate else None,
        tuple(each for each in settings if not each[0].startswith("_")),
    )


def _translate(activation: Any, leaves: dict[str, list[int]]) -> Expression:
    """`leaves` says which of its input's columns each of the epilogue's sums stands for."""
    numbers = torch.arange(_WIDTH, dtype=torch.float32, device="cpu")[None]
    # Any tensor of the module's then becomes a node of its own, which has no translation.
    trace = make_fx(lambda x: activation(x), tracing_mode="fake", _allow_non_fake_inputs=True)
    graph = trace(numbers).graph

    @cache
    def columns_of(node: Node) -> Any:
        """What the node gives for the columns' numbers, if it only cuts up the input."""
        if node.op == "placeholder":
            return numbers
        is_cut = name_of(node) in _CUTS or getattr(node.target, "__name__", "") == "getitem"
        if not is_cut or any(columns_of(each) is None for each in node.all_input_nodes):
            return None
        return node.target(*map_arg(node.args, columns_of), **node.kwargs)

    @cache
    def tree_of(node: Node) -> Expression:
        if not isinstance(columns := columns_of(node), Tensor):
            return translate(node, tree_of)
        for name, own in leaves.items():
            if columns.tolist() == [own]:
                return Variable(name, Kind.FLOAT)
        raise Left("it does not take the gate's columns and the up projection's as it declares")

    return tree_of(graph.output_node().args[0])
