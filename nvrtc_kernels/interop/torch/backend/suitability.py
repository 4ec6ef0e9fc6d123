"""Which products and attention calls we run at least as fast as PyTorch. The rest raise `Left`."""

import torch
from torch import Tensor

from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.interop.torch.backend.nodes import Left, hints, leaving_on_errors
from nvrtc_kernels.runtime.device import get_device

DTYPES = torch.float16, torch.bfloat16

_SMALL_BATCHED_SIDE = 512
_MOST_DECODING_QUERIES = 16
_SHORT, _SHORT_WITH_A_MASK = 256, 128  # lengths, for inference and for training


def target_of(device: torch.device) -> Target:
    if device.type != "cuda" or torch.version.hip:
        raise Left(f"it is on the {device.type}")
    with leaving_on_errors():
        target = get_device(device.index).target
    if not target.is_hopper:
        raise Left("only Hopper's kernels are known to be faster")
    return target


def require_operands(a: Tensor, b: Tensor) -> None:
    target_of(a.device)
    if a.dtype not in DTYPES:
        raise Left(f"it is in {a.dtype}")
    if 0 in hints((*a.shape, *b.shape)):
        raise Left("it is empty")


def require_speed(a: Tensor, b: Tensor) -> None:
    (*batch, m, k), n = hints(a.shape), hints(b.shape)[-1]
    if batch and sorted((m, n, k))[1] < _SMALL_BATCHED_SIDE:
        raise Left("cuBLAS may be faster on a batch of small matrices")


def require_attention(
    q: Tensor, k: Tensor, mask: Tensor | None, trains: bool, is_repeated: bool
) -> None:
    """Of `scaled_dot_product_attention`. We are spared K and V's copy if that `is_repeated`."""
    queries, keys = hints((q.shape[2], k.shape[2]))
    if mask is not None and mask.requires_grad:
        raise Left("its bias needs a gradient, which we find no faster")
    if mask is not None and hints(mask.stride())[-1:] != (1,):
        return  # PyTorch has no fused kernel for that
    if is_repeated and queries <= _MOST_DECODING_QUERIES:
        return
    if queries <= _MOST_DECODING_QUERIES and mask is not None and not trains:
        raise Left("cuDNN is faster at decoding under a mask")
    if max(queries, keys) <= (_SHORT_WITH_A_MASK * (mask is not None) if trains else _SHORT):
        raise Left("cuDNN may be faster on short sequences")


def require_flex(has_block_mask: bool, has_score: bool, reads_tensors: bool) -> None:
    """A `BlockMask` has found its blocks beforehand, while we find ours in each call."""
    if has_block_mask and reads_tensors and not has_score:
        raise Left("FlexAttention is faster when it has only a mask that reads tensors")
