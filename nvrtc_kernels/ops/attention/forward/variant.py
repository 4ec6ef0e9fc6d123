"""A forward kernel's name and parameters."""

from functools import cache

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import (
    FLOAT,
    INT,
    LONG,
    TENSOR_MAP,
    UINT,
    Params,
    declare_params,
    pointer_to,
)
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, KvLoad
from nvrtc_kernels.ops.attention.forward.loads import load_params
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS, bias_params, result_params
from nvrtc_kernels.ops.attention.passes.block_sparse import LIST_PARAMS
from nvrtc_kernels.ops.attention.passes.split_kv import BATCH_PARAMS, SCHEDULE_PARAMS
from nvrtc_kernels.ops.attention.problem import SCALED

_DENSE_PARAMS = {
    **dict.fromkeys(("batch", "heads", "tiles", "query_tiles"), UINT),
    **dict.fromkeys(("section_heads", "odd_heads", "batch_is_inner"), UINT),
    "claimed": pointer_to("unsigned"),
}


@cache
def variant(kernel: AttentionKernel) -> Variant:
    operands = kernel.operands
    features = {
        f"{'staged' if kernel.staged else 'direct'}_{operands.bias}": operands.bias,
        "split_kv": operands.is_split_kv and not kernel.is_decode,
        "paged": operands.is_paged,
        "latent": operands.is_latent,
        "invariant": operands.is_invariant,
        "cp_async": operands.kv_load is KvLoad.CP_ASYNC and kernel.has_tma,
        "scaled": operands.has_scales,
        "fast": (fast := operands.is_fp8 and not operands.promotes),
    }
    words = [
        f"nk_attention_{kernel.arch}",
        *dict.fromkeys((operands.dtype.name, operands.stored.name)),
        f"{operands.out_dtype}_d{operands.head_dim_qk}x{operands.head_dim_v}",
        *operands.functors.features,
        *(name for name, present in features.items() if present),
        "{}x{}_s{}".format(*kernel.tile, kernel.stages),
    ]
    return Variant(
        name="_".join(words),
        template=f"attention/{kernel.arch}.cu.jinja",
        traits=kernel,
        params=_params(kernel),
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        build_seconds=0.1 + (kernel.tile[1] + operands.head_dim_v) / 240,
        family=kernel.family,
        precision="fast" if fast else "accurate",
        blocks_per_sm=kernel.blocks_per_sm,
    )


def _params(kernel: AttentionKernel) -> Params:
    operands, scales = kernel.operands, {}
    bias = {"staged": TENSOR_MAP} if kernel.staged else bias_params(operands.bias)
    if operands.has_scales:
        scales = {f"{name}_scales": pointer_to("const char") for name in SCALED}
        scales |= dict.fromkeys(("scale_batch_strides", "scale_head_strides"), LONG.array(4))
        scales["scale_bytes"] = INT.array(4)
    return declare_params(
        **load_params(kernel),
        **bias,
        **scales,
        **result_params(operands.out_dtype),
        **SEQUENCE_PARAMS,
        scale=FLOAT,
        right=INT,
        **dict.fromkeys(("heads_per_k", "heads_per_v"), UINT),
        **(SCHEDULE_PARAMS if operands.is_split_kv else _DENSE_PARAMS)
        | (BATCH_PARAMS if kernel.is_decode else {}),
        **operands.functors.params,
        **(LIST_PARAMS if operands.functors.user_mask else {}),
    )
