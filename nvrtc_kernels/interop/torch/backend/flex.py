"""Translates a call of `flex_attention`: its score and mask functions, and its block mask."""

from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from nvrtc_kernels.core.dtypes import INT8
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, apply, constant, convert
from nvrtc_kernels.core.expressions.unparse import unparse
from nvrtc_kernels.interop.torch.backend.indexing import COORDINATES, Elements
from nvrtc_kernels.interop.torch.backend.nodes import Left, example_of, is_one, same
from nvrtc_kernels.interop.torch.backend.stand_ins import BLOCKS
from nvrtc_kernels.ops.attention.expressions import SCORE

_WHOLE = 1 << 30  # the size of the one block that a call without a block mask has


def translate(module: GraphModule, node: Node) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Our options, and the arguments for the table of blocks, if the mask reads one."""
    q, _, _, score_mod, block_mask, scale, _, for_score, for_mask = node.args
    lists, (rows, columns, mask_mod) = block_mask[2:6], block_mask[-3:]
    rows, columns = (int(example_of(x)) if isinstance(x, Node) else x for x in (rows, columns))
    coordinates = list(COORDINATES.values())
    score, inputs = _function(module, score_mod, [SCORE, *coordinates], for_score, "y")
    mask, of_mask = _function(module, mask_mod, coordinates, for_mask, "x")
    options = {"scale": scale, "inputs": inputs | of_mask}
    if score != SCORE:
        options["score"] = unparse([convert(score, Kind.FLOAT)])[0]

    # The lists need not agree with the function. PyTorch applies it only to partial blocks.
    mask, blocks = convert(mask, Kind.BOOL), tuple[Any, ...]()
    if (rows, columns) != (_WHOLE, _WHOLE):
        state = _state(example_of(lists[0]).shape, example_of(q).shape, rows, columns)
        mask = apply("&", apply(">", state, 0), apply("|", apply(">", state, 1), mask))
        blocks = columns, *lists
    if mask != constant(True):
        options["mask"] = unparse([mask])[0]
    return options, blocks


def fake_table(blocks: tuple[Any, ...]) -> Any:
    counts = example_of(blocks[1])
    with counts.fake_mode:
        return counts.new_empty((*counts.shape, 1), dtype=torch.int8)


def _state(shape: Any, shape_q: Any, rows: int, columns: int) -> Expression:
    indices: list[Expression] = []
    for name, size, of_q in zip("bh", shape, shape_q, strict=False):
        if not is_one(size) and not same([size], [of_q]):
            raise Left("its block mask is for another batch, or other heads")
        indices.append(constant(0) if is_one(size) else COORDINATES[name])
    for name, size in zip("ij", (rows, columns), strict=True):
        if size.bit_count() != 1:
            raise Left("the size of its blocks is not a power of two")
        indices.append(apply(">>", COORDINATES[name], size.bit_length() - 1))
    return Element(BLOCKS, INT8, tuple(indices))


def _function(
    module: GraphModule, name: Node, given: list[Any], captured: Any, prefix: str
) -> tuple[Expression, dict[str, Node]]:
    """Its tree, and the nodes of the outer graph that are its inputs."""
    function = module.get_submodule(name.target)
    examples = list(map(example_of, function.graph.find_nodes(op="placeholder")))
    try:
        with examples[0].fake_mode, TransformGetItemToIndex(), torch.no_grad():
            graph = make_fx(function)(*examples).graph
    except RuntimeError as error:
        raise Left("its score or mask function cannot be traced") from error
    arguments = graph.find_nodes(op="placeholder")
    outer = dict(zip(arguments[len(given) :], captured, strict=True))
    elements = Elements(dict(zip(arguments, given, strict=False)), lambda x, _: x in outer, prefix)
    (result,) = torch.utils._pytree.tree_leaves(graph.output_node().args)
    tree = elements.at(result, ())
    return tree, {name: outer[node] for name, node in elements.inputs_of(tree).items()}
