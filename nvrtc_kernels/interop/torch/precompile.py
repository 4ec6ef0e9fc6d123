"""Builds all the kernels that a model can need."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.deploy.precompile import precompile_with_progress
from nvrtc_kernels.plans.dispatch import watching_specs


def precompile(model: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Kernel]:
    """Calls `model(*args, **kwargs)` once, and builds what it needs at any batch size and length.

    If the result needs a gradient, so does the backward pass run. No `.grad` is changed.
    """
    with watching_specs() as entries:
        results = tree_leaves(model(*args, **kwargs))
        results = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
        if results:
            gradients = list(map(torch.zeros_like, results))
            torch.autograd.grad(results, _leaves(results), gradients, allow_unused=True)
    return precompile_with_progress(entries)


def _leaves(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that `backward` would give a gradient."""
    nodes, seen = [torch.autograd.graph.get_gradient_edge(x).node for x in results], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
