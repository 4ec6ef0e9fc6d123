"""Which kernels an attention spec can need, and which of them a call gets. It names no family."""

from contextlib import suppress
from functools import cache, partial

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import clamp
from nvrtc_kernels.core.symbols import computed
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.ops.arch.sm90 import MMA_ROWS
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.fields import AttentionFields
from nvrtc_kernels.ops.attention.forward import decode, families
from nvrtc_kernels.ops.attention.forward.heuristic import fastest, rank
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, Operands, Path
from nvrtc_kernels.ops.attention.forward.paths import Shape, operands_of, path_of, paths
from nvrtc_kernels.ops.attention.options import MOST_DECODING_QUERIES
from nvrtc_kernels.ops.families import Families

FAMILIES = Families[AttentionKernel](families)

_TUNING_EXTRAS = ((64, 128), (128, 64), (128, 176), (192, 64))  # the heuristic never picks them

Kernels = tuple[AttentionKernel, ...]


def choose(
    spec: AttentionFields,
    config: AttentionConfig,
    target: Target,
    is_aligned: bool,
    shape: Shape,
    may_decode: bool = True,
) -> AttentionKernel:
    path = path_of(spec, shape, may_decode * most_decode_rows(spec, config, target), is_aligned)
    kernels = _kernels(spec, path, config, target)
    if kernels[0].operands.is_split_kv:  # its choice is one comparison, which is quicker to replay
        return rank(kernels, shape, target)[0]
    return kernels[computed(partial(fastest, kernels, target), *shape)]


def most_decode_rows(spec: AttentionFields, config: AttentionConfig, target: Target) -> int:
    """Calls with up to so many rows of a group may get the decode kernel, if this is not 0."""
    if spec.mask or spec.mask_tensor or spec.dropout:  # a planner must run, or heads share no tile
        return 0
    if config.tile and config.tile[0] <= MMA_ROWS:  # a taller one is meant for longer calls
        return 0
    family = _family(spec, config, target)
    operands = operands_of(spec, Path.DECODE, family)
    # The other kernels widen FP8 so slowly that it is faster to read it for two tiles.
    return family.leaves_decoding(operands) * decode.ROWS * 2 // operands.stored.size


def reachable(
    spec: AttentionFields, config: AttentionConfig, target: Target
) -> list[AttentionKernel]:
    """All that a call can get, on any card, the likeliest first."""
    shape, found = _typical_shape(spec), []
    exact = all(isinstance(n, int) for n in (spec.batch, spec.heads, spec.seq_q, spec.seq_kv))
    rows = most_decode_rows(spec, config, target)
    likeliest = path_of(spec, shape, rows)
    for path in sorted(paths(spec, rows), key=lambda path: path is not likeliest):
        kernels = _kernels(spec, path, config, target)
        ranked = rank(kernels, shape, target)
        if exact and not ranked[0].operands.is_split_kv:
            chosen = {rank(kernels, shape, card)[0] for card in every_card(target)}
            ranked = [each for each in ranked if each in chosen]
        found += ranked
        if path is Path.DECODE and not spec.batch_invariant:  # for the calls that are planned
            found += [x for x in _kernels(spec, Path.SPLIT_KV, config, target) if x.prefetches_kv]
    return list(dict.fromkeys(found))


def candidates(spec: AttentionFields, target: Target) -> list[AttentionConfig]:
    """The heuristic's ranking, and then what only tuning tries."""
    if spec.batch_invariant:  # a tuned tile would change the bits at some sizes
        return [AttentionConfig(family=FAMILIES.choose(None, target).family)]
    shape = _typical_shape(spec)

    def ranked(config: AttentionConfig, may_decode: bool = True) -> list[AttentionKernel]:
        path = path_of(spec, shape, may_decode * most_decode_rows(spec, config, target))
        return rank(_kernels(spec, path, config, target), shape, target)

    kernels = ranked(AttentionConfig()) + ranked(AttentionConfig(), may_decode=False)
    last, configs = kernels[-1], []
    for tile in _TUNING_EXTRAS:
        with suppress(SpecError):
            extra = last.configure(last.operands, tile, None, target)
            kernels += [extra] * (not extra.may_spill)
    for kernel in dict.fromkeys(kernels):
        with suppress(SpecError):  # its config must be accepted, and lead back to it
            configs += [kernel.config] * (ranked(kernel.config) == [kernel])
    return configs or [AttentionConfig(family=last.family)]


def _typical_shape(spec: AttentionFields) -> Shape:
    batch, heads, seq_q, seq_kv = spec._typical_shape
    shared = [clamp(heads, getattr(spec, name)) for name in ("heads_k", "heads_v")]
    return Shape(batch * heads, seq_q, seq_kv, 1 if spec.dropout else heads // max(*shared, 1))


def _family(
    spec: AttentionFields, config: AttentionConfig, target: Target
) -> type[AttentionKernel]:
    family = FAMILIES.choose(config.family, target)
    if config.tile and config.tile[0] == decode.ROWS:
        return decode.DecodeAttention
    return family.for_wide_heads() if spec._is_wide else family


def _kernels(spec: AttentionFields, path: Path, config: AttentionConfig, target: Target) -> Kernels:
    """A config must suit the kernel of a long call. Any other that it does not suit ignores it."""
    family = _family(spec, config, target)
    if spec.batch_invariant and (config.tile or config.split_kv):
        raise SpecError("batch_invariant fixes the tile and the splits. Leave them out of config.")
    long_path = path_of(spec, Shape(1, MOST_DECODING_QUERIES + 1, 1), decode_rows=0)
    of_long = _fitting(spec, long_path, family, target)
    kernels = _configured(family, of_long, config, target)
    if path is Path.DECODE and not family.is_decode:
        family, config = decode.DecodeAttention, AttentionConfig()
    operands = _fitting(spec, path, family, target)
    if spec.batch_invariant:  # one tile, which fits however the keys are loaded
        copied = operands_of(spec, Path.MISALIGNED_POOL, family)
        tile = max(each.tile for each in _configured(family, copied, config, target))
        return (family.configure(operands, tile, config.stages, target),)
    if operands == of_long and type(kernels[0]) is family:
        return kernels
    if operands.is_split_kv and not spec.bias:  # reading a bias directly takes more registers
        with suppress(SpecError):
            return _configured(family, operands, config, target)
    return _configured(family, operands, AttentionConfig(), target)


def _fitting(
    spec: AttentionFields, path: Path, family: type[AttentionKernel], target: Target
) -> Operands:
    """A staged bias needs a wide tile. If no such tile fits, the bias is read directly."""
    operands = operands_of(spec, path, family)
    try:
        if operands.path is Path.STAGED_BIAS:
            _configured(family, operands, AttentionConfig(), target)
    except SpecError:
        return operands_of(spec, Path.DENSE, family)
    return operands


@cache
def _configured(
    family: type[AttentionKernel], operands: Operands, config: AttentionConfig, target: Target
) -> Kernels:
    """The kernels that agree with the fields that `config` sets."""
    if config.tile:
        return (family.configure(operands, config.tile, config.stages, target),)
    kernels, refusals = [], []
    for queries, widths in family.default_tiles(operands).items():
        fit = []
        for keys in widths:
            try:
                fit.append(family.configure(operands, (queries, keys), config.stages, target))
            except SpecError as error:
                refusals.append(error)
        enough = 0 if config.stages else family.least_default_stages
        if fit := [each for each in fit if not each.may_spill and each.stages >= enough]:
            kernels.append(max(fit, key=lambda each: each.blocks_per_sm))
    if not kernels:
        raise refusals[-1]
    return tuple(kernels)
