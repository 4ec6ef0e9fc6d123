"""Which passes give the gradients of q, k and v that a spec wants. No shape enters into it."""

from contextlib import suppress
from functools import cache

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch.sm90 import MMA_DEPTH_BYTES
from nvrtc_kernels.ops.attention.backward import families
from nvrtc_kernels.ops.attention.backward.config import AttentionBackwardConfig
from nvrtc_kernels.ops.attention.backward.fields import BackwardFields
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel, Operands
from nvrtc_kernels.ops.families import Families

FAMILIES = Families[BackwardKernel](families)

Passes = tuple[BackwardKernel, ...]


def operands_of(spec: BackwardFields) -> Operands:
    dtype = parse_dtype(spec.dtype)
    sizes = (round_up(x, MMA_DEPTH_BYTES // dtype.size) for x in (spec.head_dim, spec.head_dim_v))
    head_dim_qk, head_dim_v = sizes
    functors, bias = spec._functors(stages_bias=False), spec.bias and parse_dtype(spec.bias)
    return Operands(dtype, head_dim_qk, head_dim_v, functors, bias, spec.packed)


def choose(spec: BackwardFields, config: AttentionBackwardConfig, target: Target) -> Passes:
    wanted = "".join(name for name in "qkv" if name in spec._wanted.values())
    return _passes(operands_of(spec), wanted, config, target)


def candidates(spec: BackwardFields, target: Target) -> list[AttentionBackwardConfig]:
    """The default first, and then each other set of passes that its family has."""
    family = FAMILIES.choose(None, target)
    found: dict[Passes, AttentionBackwardConfig] = {}
    for fused in (True, False):
        for tile in (None, *((rows, family.outer_rows) for rows in family.inner_choices)):
            config = AttentionBackwardConfig(family=family.family, tile=tile, fused=fused)
            with suppress(SpecError):
                found.setdefault(choose(spec, config, target), config)
    return list(found.values())


@cache
def _passes(
    operands: Operands, wanted: str, config: AttentionBackwardConfig, target: Target
) -> Passes:
    family = FAMILIES.choose(config.family, target)
    over_keys = wanted.removeprefix("q")
    if "qk" in wanted and config.fused is not False and family.can_fuse(operands):
        parts = [wanted]
    elif operands.fits_dk_and_dv:
        parts = [over_keys] * bool(over_keys) + ["q"] * ("q" in wanted)
    else:
        parts = list(wanted)
    tiles = {gives: None if gives == "q" else config.tile for gives in parts}
    return tuple(family.configure(operands, gives, tile, target) for gives, tile in tiles.items())
