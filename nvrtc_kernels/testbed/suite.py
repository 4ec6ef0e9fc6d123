"""The problems that `check` runs when it is given none."""

from itertools import product
from typing import Any, NamedTuple

from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.spec import GemmSpec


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
        (AttentionSpec(128, dtype="fp16", causal=True), {}),
        (AttentionSpec(64, window=True), {"padded": True}),
        (AttentionSpec(256, batch=2, heads=4, seq_q=300, seq_kv=700), {"scale": -0.05}),
        (AttentionSpec(192, head_dim_v=128, causal=True, bias="bf16"), {"padded": True}),
    ]
    return [Problem(spec, None, options) for spec, options in problems]
