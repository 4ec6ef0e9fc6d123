"""The names and parameters of the backward kernels."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import FLOAT, INT, LONG, UINT, ParamType, declare_params, pointer_to
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel, Operands
from nvrtc_kernels.ops.attention.functors import Functors
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS, bias_params

PREFIX = "nk_attention_backward"

_CUTS = {"cuts": pointer_to("int").array(2), "batch": UINT}
_SEGMENTS = {**SEQUENCE_PARAMS, **_CUTS, "right": INT, "padded_rows": UINT}
_VISITS = {"visits": pointer_to("unsigned"), "visits_stride": LONG, "listed_heads": UINT}
_GRADIENTS = {
    "gradients": pointer_to("void").array(3),
    "gradient_strides": LONG.array(9),
    "is_partial": INT.array(3),
}
_SCHEDULE = dict.fromkeys(
    ("units", "outer_tiles", "groups", "section_heads", "scheduled_heads", "spacing"), UINT
)
_DQ_SUMS = {"dq_sums": pointer_to("float"), "dq_counters": pointer_to("unsigned"), "dq_runs": UINT}

CUTS_VARIANT = Variant(
    f"{PREFIX}_cuts",
    "attention/backward/cuts.cu.jinja",
    traits=None,
    params=declare_params(
        **_CUTS,
        cu_seqlens=pointer_to("const int").array(2),
        cu_seqlens_strides=LONG.array(2),
        **dict.fromkeys(("seq_q", "seq_kv"), INT),
    ),
    threads=2 * WARP_THREADS,
)


# The templates read the attributes of these two.
class Preprocess(NamedTuple):
    operands: Operands
    dq_queries: int  # in a tile of the fused pass, or 0 if there is none


class VisitLister(NamedTuple):
    tile: tuple[int, ...]
    functors: Functors
    is_varlen: bool


def lister_of(kernel: BackwardKernel) -> VisitLister | None:
    """The kernel that must run first, under a mask of the user's."""
    functors = kernel.operands.functors
    lister = VisitLister(kernel.tile, functors.only_mask, kernel.operands.is_varlen)
    return lister if functors.user_mask else None


def score_params(operands: Operands) -> dict[str, ParamType]:
    """Of any kernel that computes scores."""
    return {
        **_SEGMENTS,
        **operands.functors.params,
        **bias_params(operands.bias),
        **(_VISITS if operands.functors.user_mask else {}),
        "row_stats": pointer_to("void"),
        "head_dims": INT.array(2),
        "scale": FLOAT,
        **dict.fromkeys(("heads", "heads_per_k", "heads_per_v"), UINT),
    }


@cache
def pass_variant(kernel: BackwardKernel) -> Variant:
    params = declare_params(
        **kernel.operand_params,
        **score_params(kernel.operands),
        **_GRADIENTS,
        **_SCHEDULE,
        group_heads=UINT,
        **({"claimed": pointer_to("unsigned")} if kernel.is_persistent else {}),
        **(_DQ_SUMS if kernel.fuses_dq else {}),
    )
    tile = "x".join(map(str, kernel.tile))
    return Variant(
        name=f"{PREFIX}_{kernel.arch}_{kernel.gives}_{kernel.operands.label}_{tile}",
        template=f"attention/backward/{kernel.arch}.cu.jinja",
        traits=kernel,
        params=params,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        build_seconds=1.5,
        family=kernel.family,
    )


@cache
def preprocess_variant(traits: Preprocess) -> Variant:
    params = declare_params(
        **score_params(traits.operands),
        rows=pointer_to(f"const {traits.operands.dtype.cpp}").array(4),
        row_strides=LONG.array(12),
        **dict.fromkeys(("lse", "dlse"), pointer_to("const float")),
        **dict.fromkeys(("lse_strides", "dlse_strides"), LONG.array(3)),
        claims=pointer_to("unsigned").array(3),
        **(_GRADIENTS | _DQ_SUMS if traits.dq_queries else {}),
    )
    name = f"{PREFIX}_preprocess_{traits.operands.label}"
    name += f"_{traits.dq_queries}" * (traits.dq_queries > 0)
    template = "attention/backward/preprocess.cu.jinja"
    blocks = 2 if traits.operands.has_excess else 3
    return Variant(name, template, traits, params, threads=256, blocks_per_sm=blocks)


@cache
def visits_variant(lister: VisitLister) -> Variant:
    params = declare_params(**_SEGMENTS, **lister.functors.params, **_VISITS)
    name = "{}_visits_{}x{}".format(PREFIX, *lister.tile) + "_varlen" * lister.is_varlen
    return Variant(name, "attention/backward/visits.cu.jinja", lister, params, threads=512)


@cache
def sinks_variant(operands: Operands) -> Variant:
    sums = {"sums": pointer_to("float"), "sums_strides": LONG.array(2)}
    params = declare_params(**score_params(operands), **sums)
    name = f"{PREFIX}_sinks_{operands.label}"
    return Variant(name, "attention/backward/sinks.cu.jinja", operands, params, WARP_THREADS)
