"""The problems that `check` runs when it is given none, or only a family."""

from itertools import product
from typing import Any, NamedTuple

from nvrtc_kernels.core.spec import Spec, config_table
from nvrtc_kernels.ops.attention.backward.spec import AttentionBackwardSpec
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.spec import GemmSpec, GroupedGemmSpec
from nvrtc_kernels.ops.moe.backward.spec import MoeBackwardSpec
from nvrtc_kernels.ops.moe.spec import MoeSpec
from nvrtc_kernels.ops.quantize.spec import QuantizeSpec
from nvrtc_kernels.ops.weights.spec import PackWeightsSpec

_SHORT: Any = dict.fromkeys(("seq_q", "seq_kv"), range(1, 401))
_MXFP4 = {"weights": "mxfp4"}
WHOLE_COLLECTIVE_FAMILY = GemmConfig(family="collective")
COLLECTIVE_CONFIGS = [
    GemmConfig(
        tile=(128, 128, 64),
        cluster=(2, 1),
        stages=stages,
        schedule=schedule,
        epilogue_schedule=epilogue,
    )
    for schedule, epilogue, stages in (
        ("auto", "auto", None),
        ("auto", "auto", 5),
        ("tma", "no_smem", None),
        ("warp_specialized", "no_smem", None),
        ("pingpong", "tma", None),
    )
]


class Problem(NamedTuple):
    """The arguments of `check`."""

    spec: Spec
    config: Any
    options: dict[str, Any]


def built_in_suite() -> list[Problem]:
    problems: list[tuple[Spec, dict[str, Any]]] = [
        (GemmSpec(2048, 2048, 2048, batch=2, dtype="fp16", layout_d="col"), {}),
        (GemmSpec(range(1, 4097), 1024, 1024), {"alpha": 0.5, "beta": 2}),
        (GemmSpec(1000, 1000, 1000, out_dtype="fp32"), {"beta": 1, "layout_c": "col"}),
        (GemmSpec(333, 1953, 7, batch=3), {"beta": -1}),
        (GemmSpec(64, 64, 0), {"beta": 3}),
        *(
            (GemmSpec(520, 776, 264, layout_a=layout_a, layout_b=layout_b), {})
            for layout_a, layout_b in product(("row", "col"), repeat=2)
        ),
        (GemmSpec(5, 1024, 8192), {}),
        (GemmSpec(520, 776, 264, epilogue="gelu(acc + bias)", inputs={"bias": "bf16[n]"}), {}),
        (GemmSpec(520, 776, 264, epilogue="silu(acc0) * acc1"), {"alpha": 0.125}),
        (GroupedGemmSpec(1000, 776, 264, groups=6), {}),
        *((GemmSpec(520, 776, 264, dtype=dtype), {}) for dtype in ("int8", "fp32", "fp64")),
        (AttentionSpec(128, dtype="fp16", causal=True), {}),
        (AttentionSpec(64, window=True), {"padded": True}),
        (AttentionSpec(256, batch=2, heads=4, seq_q=300, seq_kv=700), {"scale": -0.05}),
        (AttentionSpec(192, head_dim_v=128, causal=True, bias="bf16"), {"padded": True}),
        (AttentionSpec(128, mask="i // 300 >= j // 300", softcap=True, sinks="fp32"), {}),
        (AttentionSpec(64, causal=True, dropout=True), {}),
        (AttentionSpec(100, dtype_kv="e4m3", page_size=24, seq_q=1), {"padded": True}),
        (AttentionSpec(576, head_dim_v=512, latent=True, heads=32, seq_q=2), {"padded": True}),
        (AttentionBackwardSpec(128, causal=True, **_SHORT), {"padded": True}),
        (AttentionBackwardSpec(256, dropout=True, bias="bf16", wrt="q,k,v,bias", **_SHORT), {}),
        (MoeSpec(fused="concatenated"), {}),
        (MoeSpec(range(1, 65), 384, 256, 8, 2, w_in=_MXFP4, w_out=_MXFP4), {}),
        (MoeBackwardSpec(300, 264, 136, 6, 2), {}),
        (QuantizeSpec(block=(1, 32), layout="128x4"), {}),
        (GemmSpec(520, 776, 1000, dtype="e4m3", scale_a="1x128", scale_b="128x128"), {}),
        (GemmSpec(16, 776, 1000, dtype_b="e4m3", scale_b="32x1"), {}),
        (PackWeightsSpec(weights="gptq", ordered=True), {}),
        (GemmSpec(range(1, 65), 776, 1024, dtype="fp16", weights="awq"), {}),
        (AttentionSpec(128, dtype="e4m3", causal=True), {"padded": True}),
        (AttentionSpec(128, dtype="e4m3", mx=True, causal=True), {"padded": True}),
    ]
    return [Problem(spec, None, options) for spec, options in problems]


def tour_fields(config: Any) -> dict[str, Any]:
    """The defaults of a spec whose check `expand` makes a tour."""
    return {"dtype": "fp16", "layout_d": "col"} if config == WHOLE_COLLECTIVE_FAMILY else {}


def expand(problem: Problem) -> list[Problem]:
    """The `collective` family with no other field stands for a tour of its schedules."""
    if problem.config != WHOLE_COLLECTIVE_FAMILY:
        # With no config at all, a check covers what a call would use, tuned or not.
        return [problem if config_table(problem.config) else problem._replace(config=None)]
    options = problem.options | {"integers": True}
    return [Problem(problem.spec, config, options) for config in COLLECTIVE_CONFIGS]
