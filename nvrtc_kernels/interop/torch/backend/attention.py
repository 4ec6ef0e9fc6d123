"""Replaces the calls of attention in a graph that Dynamo has traced."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_int

from nvrtc_kernels.interop.torch.backend import flex, repeated_heads, stand_ins, suitability
from nvrtc_kernels.interop.torch.backend.building import as_hinted, lower
from nvrtc_kernels.interop.torch.backend.nodes import Left, example_of, hints
from nvrtc_kernels.ops.attention.backward.options import backward_call
from nvrtc_kernels.ops.attention.backward.spec import AttentionBackwardSpec
from nvrtc_kernels.ops.attention.options import attention_call
from nvrtc_kernels.ops.attention.spec import AttentionSpec

_SDPA = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_SDPA_NAMES = (
    "query",
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
)
_PERMUTING, _COPYING = ("transpose", "permute"), ("contiguous", "reshape", "flatten")


def replace_attention(root: GraphModule) -> list[str]:
    """Also in its subgraphs, as of checkpoints. Returns a reason for each call that it left."""
    left = []
    for module in [each for each in root.modules() if isinstance(each, GraphModule)]:
        for node in list(module.graph.nodes):
            try:
                if node.target in _SDPA:
                    _replace_sdpa(node)
                elif node.target is torch.ops.higher_order.flex_attention:
                    _replace_flex(module, node)
            except Left as reason:
                left.append(f"{node.target.__name__}, since {reason}")
        module.recompile()
    return left


def _replace_sdpa(node: Node) -> None:
    named = dict(zip(_SDPA_NAMES, node.args, strict=False)) | node.kwargs
    qkv, mask = [named[name] for name in _SDPA_NAMES[:3]], named.get("attn_mask")
    options = {"causal": named.get("is_causal", False), "align": "top_left"}
    options |= {"scale": named.get("scale"), "dropout": named.get("dropout_p") or None}
    if isinstance(options["causal"], Node):
        raise Left("is_causal is symbolic")
    if mask is not None:
        options["mask" if example_of(mask).dtype is torch.bool else "bias"] = mask
    options = {name: x for name, x in options.items() if x is not None}
    o = example_of(node)
    _require_runs(qkv, o, options)
    q, k, _ = map(example_of, qkv)
    repeats = repeated_heads.find(*qkv[1:])
    suitability.require_attention(q, k, mask and example_of(mask), o.requires_grad, bool(repeats))
    order = _order_to_keep([node], o)
    repeated_heads.undo(repeats)
    node.target, node.args, node.kwargs = stand_ins.sdpa, (*qkv, o.dtype, order), options


def _replace_flex(module: GraphModule, node: Node) -> None:
    users: list[list[Node]] = [[], [], []]
    for user in node.users:
        if user.target is not operator.getitem:
            raise Left("its results are used as a whole")
        users[user.args[1]].append(user)
    if any(each.users for each in users[2]):
        raise Left("it returns each row's largest score")
    o, (qkv, (options, blocks)) = example_of(node)[0], (node.args[:3], flex.translate(module, node))
    inputs = options["inputs"] | ({stand_ins.BLOCKS: flex.fake_table(blocks)} if blocks else {})
    _require_runs(qkv, o, options | {"inputs": inputs})
    suitability.require_flex(bool(blocks), "score" in options, bool(options["inputs"]))
    order = _order_to_keep(users[0], o)
    node.target, node.args, node.kwargs = stand_ins.flex, (*qkv, blocks, order), options


def _require_runs(qkv: Any, o: Tensor, options: dict[str, Any]) -> None:
    """`o` has the dtype that autocast would give the operands."""

    def value_of(given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value_of(each) for name, each in given.items()}
        value = example_of(given) if isinstance(given, Node) else given
        if isinstance(value, Tensor) and (
            type(value) is not FakeTensor or value.device != o.device
        ):
            raise Left(f"it reads a tensor subclass, or a tensor that is not on {o.device}")
        return as_hinted(value)

    given, known = list(map(value_of, qkv)), value_of(options)
    suitability.target_of(o.device)
    if o.dtype not in suitability.DTYPES:
        raise Left(f"it is in {o.dtype}")
    if any(x.dim() != 4 for x in given):
        raise Left("its operands do not have four axes")
    for x in given:
        guard_int(x.shape[-1])  # since another head size might be one that we refuse
    with o.fake_mode, torch.no_grad():
        q, k, v = (x.to(o.dtype) for x in given)
        stats = q.new_empty(q.shape[:3], dtype=torch.float32)
    known |= {"return_stats": True} | ({"seed": 0} if "dropout" in known else {})
    lower(AttentionSpec, attention_call(q, k, v, None, known))
    if o.requires_grad:
        lower(AttentionBackwardSpec, backward_call((o, q, k, v, o, stats), None, None, known))


def _order_to_keep(nodes: list[Node], o: Tensor) -> tuple[int, ...] | None:
    """The result's order of axes in memory, unless nothing could notice another."""

    def is_blind(user: Node) -> bool:
        name = user.target if user.op == "call_method" else None
        return name in _COPYING or (name in _PERMUTING and all(map(is_blind, user.users)))

    if all(is_blind(user) for node in nodes for user in node.users):
        return None
    strides = hints(o.stride())
    return tuple(sorted(range(4), key=lambda axis: -strides[axis]))
