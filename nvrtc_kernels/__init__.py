"""GPU kernels generated from a problem spec in about a second, with no CUDA toolkit.

The names here are the public interface. Every submodule is private, except for `interop.torch` and
`interop.transformers`.
"""

from nvrtc_kernels.core.errors import (
    BundleError,
    CacheMissError,
    CompileError,
    DeviceError,
    Error,
    SpecError,
    UnsupportedError,
)
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.deploy.precompile import precompile
from nvrtc_kernels.jit.stats import stats
from nvrtc_kernels.ops.attention.api import attention, attention_varlen
from nvrtc_kernels.ops.attention.backward.api import attention_backward, attention_varlen_backward
from nvrtc_kernels.ops.attention.backward.config import AttentionBackwardConfig
from nvrtc_kernels.ops.attention.backward.spec import AttentionBackwardSpec
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.custom.binding import bind
from nvrtc_kernels.ops.custom.compiling import compile, compile_operator
from nvrtc_kernels.ops.custom.tensor_map import TensorMap
from nvrtc_kernels.ops.gemm.api import gemm, grouped_gemm
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.spec import GemmSpec, GroupedGemmSpec
from nvrtc_kernels.ops.merge.api import merge_attention, merge_attention_backward
from nvrtc_kernels.ops.merge.backward import MergeAttentionBackwardSpec
from nvrtc_kernels.ops.merge.spec import MergeAttentionSpec
from nvrtc_kernels.ops.moe.api import moe, moe_backward
from nvrtc_kernels.ops.moe.backward.spec import MoeBackwardSpec
from nvrtc_kernels.ops.moe.config import MoeBackwardConfig, MoeConfig
from nvrtc_kernels.ops.moe.spec import MoeSpec
from nvrtc_kernels.ops.quantize.api import dequantize, quantize
from nvrtc_kernels.ops.quantize.spec import DequantizeSpec, QuantizeSpec
from nvrtc_kernels.ops.weights.api import pack_weights, quantize_weights
from nvrtc_kernels.ops.weights.packed import PackedWeights
from nvrtc_kernels.ops.weights.spec import (
    DequantizeWeightsSpec,
    PackWeightsSpec,
    QuantizeWeightsSpec,
    UnpackWeightsSpec,
)
from nvrtc_kernels.plans.build import build
from nvrtc_kernels.plans.candidates import candidates, notes
from nvrtc_kernels.plans.graph import Graph
from nvrtc_kernels.plans.launch import Launch
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.testbed.autotune import autotune
from nvrtc_kernels.testbed.check import check

__all__ = [
    "AttentionBackwardConfig",
    "AttentionBackwardSpec",
    "AttentionConfig",
    "AttentionSpec",
    "BundleError",
    "CacheMissError",
    "CompileError",
    "DequantizeSpec",
    "DequantizeWeightsSpec",
    "DeviceError",
    "Error",
    "GemmConfig",
    "GemmSpec",
    "Graph",
    "GroupedGemmSpec",
    "Kernel",
    "Launch",
    "MergeAttentionBackwardSpec",
    "MergeAttentionSpec",
    "MoeBackwardConfig",
    "MoeBackwardSpec",
    "MoeConfig",
    "MoeSpec",
    "PackWeightsSpec",
    "PackedWeights",
    "Plan",
    "QuantizeSpec",
    "QuantizeWeightsSpec",
    "Scaled",
    "SpecError",
    "TensorMap",
    "UnpackWeightsSpec",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "autotune",
    "bind",
    "build",
    "candidates",
    "check",
    "compile",
    "compile_operator",
    "dequantize",
    "gemm",
    "grouped_gemm",
    "merge_attention",
    "merge_attention_backward",
    "moe",
    "moe_backward",
    "notes",
    "pack_weights",
    "precompile",
    "quantize",
    "quantize_weights",
    "stats",
]
