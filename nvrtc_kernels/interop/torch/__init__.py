"""Our functions as PyTorch operators, which `torch.compile` can trace.

The names here are public, and the submodules are private.
"""

import torch.distributed

from nvrtc_kernels.interop.torch import flops
from nvrtc_kernels.interop.torch.attention import attention, attention_varlen
from nvrtc_kernels.interop.torch.gemm_operator import gemm, grouped_gemm
from nvrtc_kernels.interop.torch.linear import linear
from nvrtc_kernels.interop.torch.merge import merge_attention
from nvrtc_kernels.interop.torch.modules import replace_linears
from nvrtc_kernels.interop.torch.moe_operator import moe
from nvrtc_kernels.interop.torch.precompile import precompile
from nvrtc_kernels.interop.torch.quantize import dequantize, quantize
from nvrtc_kernels.interop.torch.quantized_linear import QuantizedLinear
from nvrtc_kernels.interop.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "QuantizedLinear",
    "attention",
    "attention_varlen",
    "dequantize",
    "gemm",
    "grouped_gemm",
    "linear",
    "merge_attention",
    "moe",
    "precompile",
    "quantize",
    "replace_linears",
    "scaled_dot_product_attention",
]

flops.register()
if torch.distributed.is_available():
    from nvrtc_kernels.interop.torch import sharding

    sharding.register()
