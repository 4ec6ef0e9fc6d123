"""The portable family, against cuBLAS and against PyTorch's FlashAttention-2."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.testbed.bench.attention import race_shape, tensors
from nvrtc_kernels.testbed.bench.gemm import race_gemm
from nvrtc_kernels.testbed.bench.race import Entrants
from nvrtc_kernels.testbed.bench.results import Row

_SHAPE = 2, 16, 16, 8192, 128  # B, Hq, Hk, S and D


def both() -> Iterator[Row]:
    yield race_gemm(4096, 4096, 4096, config=GemmConfig(family="portable"))
    for causal in (False, True):
        yield race_shape(_SHAPE, causal, partial(_attention_entrants, causal))


def _attention_entrants(causal: bool) -> Entrants:
    out, q, k, v = tensors(_SHAPE)
    config = AttentionConfig(family="portable")

    def flash() -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return Entrants(
        lambda: attention(q, k, v, causal=causal, out=out, config=config), flash, (q, k, v)
    )
