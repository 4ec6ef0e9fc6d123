"""Our functions as JAX operations, which work under `jit`, `grad` and `vmap`.

The names here are public, and the submodules are private. Importing this also makes `Scaled` and
`PackedWeights` pytrees.
"""

from jax.interpreters import ad, batching, mlir
from jax.tree_util import register_dataclass

from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.jax import ffi, gradients, launching, lowering, mapping
from nvrtc_kernels.interop.jax.drop_in import dot_product_attention
from nvrtc_kernels.interop.jax.functions import (
    attention,
    attention_varlen,
    gemm,
    grouped_gemm,
    moe,
)
from nvrtc_kernels.interop.jax.primitive import primitive
from nvrtc_kernels.ops.weights.packed import PackedWeights

__all__ = ["attention", "attention_varlen", "dot_product_attention", "gemm", "grouped_gemm", "moe"]

ffi.register(launching.launch, platform="CUDA")
# A cached lowering would not see the operations that made its operands.
mlir.register_lowering(primitive, lowering.lower, cacheable=False)
ad.primitive_jvps[primitive] = gradients.differentiate
batching.primitive_batchers[primitive] = mapping.map_over
register_dataclass(Scaled, ["data", "scale"], ["block", "layout"])
register_dataclass(PackedWeights, ["_bytes"], ["_packing", "_origin", "_transposed"])
