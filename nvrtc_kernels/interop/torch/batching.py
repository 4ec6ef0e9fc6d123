"""Rules for `torch.vmap`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.interop.torch.autograd import Differentiable, Layout, Named


def register_vmap(function: Differentiable, can_fold: Callable[[Named], bool]) -> None:
    """`can_fold` says whether the first axis of every tensor is a batch whose entries do not
    interact. The mapped axis then joins it. Otherwise each of its entries takes a call."""
    torch.library.register_vmap(function.operator, partial(_mapped, function, can_fold))


def _mapped(
    function: Differentiable,
    can_fold: Callable[[Named], bool],
    info: Any,
    axes: Sequence[Any],
    *arguments: Any,
) -> tuple[Any, int]:
    (layout, tensors), size = Layout.of(function, arguments), info.batch_size
    mapped = dict(zip(function.names, axes, strict=True))
    given = (mapped[name] if i is None else mapped[name][i] for name, i in layout.places)
    stacks = [
        x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, given, strict=True)
    ]

    def call(tensors: Sequence[Tensor]) -> Any:
        return function.operator(*layout.named(tensors).values())

    if can_fold(layout.named([each[0] for each in stacks])):
        results = call([each.flatten(0, 1) for each in stacks])
        return tuple(each.unflatten(0, (size, len(each) // size)) for each in results), 0
    each_entry = (call([each[i] for each in stacks]) for i in range(size))
    return tuple(map(torch.stack, zip(*each_entry, strict=True))), 0
