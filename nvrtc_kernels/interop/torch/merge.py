"""`torch.ops.nvrtc_kernels.merge_attention`, and its gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.autograd import Differentiable, Named, Place, Tensors
from nvrtc_kernels.interop.torch.batching import register_vmap
from nvrtc_kernels.ops.merge import api

_PARTS = dict.fromkeys(("o1", "stats1", "o2", "stats2"), "Tensor")


def merge_attention(
    o1: Tensor, stats1: Tensor, o2: Tensor, stats2: Tensor
) -> tuple[Tensor, Tensor]:
    """`nk.merge_attention` as an operator, with gradients."""
    schema.refuse_unfit("merge_attention", (o1, stats1, o2, stats2), takes_dtensors=False)
    o, stats = _forward(o1, stats1, o2, stats2)
    return o, stats


def _allocate(o1: Tensor, stats1: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(o1), torch.empty_like(stats1)


def _run(out: Tensors, **parts: Tensor) -> None:
    with torch.no_grad():  # `_rule` answers for the gradients
        api.merge_attention(*parts.values(), out=out)


def _allocate_gradients(**named: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(named[name]) for name in _PARTS)


def _run_backward(out: Tensors, d_o: Tensor, d_stats: Tensor | None, **parts: Tensor) -> None:
    with torch.no_grad():
        api.merge_attention_backward(d_o, *parts.values(), dstats=d_stats, out=out)


def _rule(
    named: Named, results: Tensors, gradients: Tensors, wanted: list[Place]
) -> Mapping[Place, Tensor]:
    (o, _), (d_o, d_stats) = results, gradients
    d_o = o.new_zeros(()).expand_as(o) if d_o is None else d_o
    found = _backward(*named.values(), d_o, d_stats)
    return {
        (name, None): x for name, x in zip(_PARTS, found, strict=True) if (name, None) in wanted
    }


_forward = Differentiable("merge_attention", _PARTS, "(Tensor, Tensor)", _run, _allocate, _rule)
_backward = Differentiable(
    "merge_attention_backward",
    _PARTS | {"d_o": "Tensor", "d_stats": "Tensor?"},
    "(Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _allocate_gradients,
)
for _each in (_forward, _backward):
    register_vmap(_each, can_fold=lambda named: named["o1"].dim() == 4)
