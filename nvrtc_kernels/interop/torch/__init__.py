"""GEMM and attention as PyTorch operators, which `torch.compile` can trace.

The names here are public, and the submodules are private.
"""

from nvrtc_kernels.interop.torch.attention import (
    attention,
    attention_varlen,
    scaled_dot_product_attention,
)
from nvrtc_kernels.interop.torch.gemm import gemm
from nvrtc_kernels.interop.torch.linear import linear
from nvrtc_kernels.interop.torch.modules import replace_linears
from nvrtc_kernels.interop.torch.precompile import precompile

__all__ = [
    "attention",
    "attention_varlen",
    "gemm",
    "linear",
    "precompile",
    "replace_linears",
    "scaled_dot_product_attention",
]
