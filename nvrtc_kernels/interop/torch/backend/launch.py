"""`torch.ops.nvrtc_kernels.launch`, which compiled graphs call in place of our other operators.

Those have dozens of arguments and a gradient, which cost the dispatcher several times what a launch
does. This one has the tensors, and one text for all the rest.
"""

import json
from functools import lru_cache

import torch
from torch import Tensor
from torch.fx import Graph, Node

from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.autograd import DIFFERENTIABLES, Layout, places_of
from nvrtc_kernels.interop.torch.backend.building import CALLS
from nvrtc_kernels.interop.torch.shortcuts import Shortcuts

_shortcuts = {function.name: Shortcuts(each.dispatcher) for function, each in CALLS.items()}


def use_launch(graph: Graph) -> None:
    for function in CALLS:
        for node in graph.find_nodes(op="call_function", target=function.operator):
            named = dict(zip(function.names, node.args, strict=True))
            given = {place: x for place, x in places_of(named) if isinstance(x, Node)}
            others = Layout(function, named, list(given)).named([None] * len(given))
            is_constant = not any(isinstance(x, torch.dtype) for x in others.values())
            if is_constant and all(isinstance(x.meta["val"], Tensor) for x in given.values()):
                others = {name: x for name, x in others.items() if x is not None}
                text = json.dumps([function.name, others, list(given)], separators=(",", ":"))
                node.target, node.args = _launch, (list(given.values()), function.name, text)
                node.meta["val"] = list(node.meta["val"])
                node.meta.pop("eager_input_vals", None)


@lru_cache(maxsize=1024)
def _layout(text: str) -> Layout:
    name, others, places = json.loads(text)
    function = DIFFERENTIABLES[name]
    return Layout(function, dict.fromkeys(function.names) | others, list(map(tuple, places)))


def _run(tensors: list[Tensor], name: str, text: str) -> list[Tensor]:
    if (results := _shortcuts[name].take(tensors, text)) is None:
        # One tensor may have several places, which the shortcut must tell apart.
        layout, distinct = _layout(text), [each.detach() for each in tensors]
        results = list(layout.function.skipping_dispatcher(named := layout.named(distinct)))
        call = CALLS[layout.function].call_of(results, **named)
        _shortcuts[name].add_with_results(call, tensors, distinct, results, text)
    return results  # type: ignore[no-any-return]


def _allocate(tensors: list[Tensor], name: str, text: str) -> list[Tensor]:
    layout = _layout(text)
    return list(layout.function.allocate(**layout.named(tensors)))


_PARAMETERS = {"tensors": "Tensor[]", "name": "str", "text": "str"}
_launch = schema.register("launch", _PARAMETERS, "Tensor[]", _run, _allocate)
