"""What a graph calls in place of PyTorch's attention. These are traced, and never run."""

import math
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.interop.torch.attention import attention

BLOCKS = "blocks"  # the input that says of each block whether it is hidden (0), partial or full (2)

Order = tuple[int, ...] | None  # of the result's axes in memory, if the graph relies on it


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, order: Order, **options: Any
) -> Tensor:
    """`dtype` is autocast's choice."""
    if (bias := options.get("bias")) is not None:
        options["bias"] = bias if bias.dtype is q.dtype is dtype else bias.to(dtype)
    return _laid_out(attention(q.to(dtype), k.to(dtype), v.to(dtype), **options), order)


def unrepeated(x: Tensor) -> Tensor:
    """A copy, in case x is updated before attention reads it. If not, Inductor makes none."""
    return (x.squeeze(2) if x.dim() == 5 else x).clone()


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: Any, order: Order, **options: Any) -> Any:
    """The operator's three results. Its log-sum-exp is to base 2."""
    if blocks:
        options["inputs"] = {**options["inputs"], BLOCKS: _table(k.shape[2], *blocks)}
    o, stats = attention(q, k, v, return_stats=True, **options)
    return _laid_out(o, order), stats / math.log(2), stats.new_empty(0)


def _table(keys: int, block_size: int, *lists: Any) -> Tensor:
    """From a `BlockMask`'s counts and indices of partial blocks, and then of full ones."""
    columns = (keys + block_size - 1) // block_size
    table = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.int8)
    for state, counts, indices in zip((1, 2), lists[::2], lists[1::2], strict=True):
        if counts is not None:  # What is not listed goes to the last column, which no key reads.
            is_listed = torch.arange(indices.shape[-1], device=table.device) < counts[..., None]
            table = table.scatter(
                -1, indices.where(is_listed, columns).clamp(max=columns).long(), state
            )
    return table


def _laid_out(o: Tensor, order: Order) -> Tensor:
    if order is None:
        return o
    return o.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


NAMES = [f"{each.__module__}.{each.__name__}" for each in (sdpa, unrepeated, flex)]
