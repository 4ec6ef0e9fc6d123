"""Which kernels an attention spec can need, and which of them a call gets. It names no family."""

from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import clamp
from nvrtc_kernels.core.program import tma_can_read
from nvrtc_kernels.core.symbols import computed
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.ops.attention.config import MOST_SPLITS, AttentionConfig
from nvrtc_kernels.ops.attention.fields import AttentionFields
from nvrtc_kernels.ops.attention.forward import decode, families
from nvrtc_kernels.ops.attention.forward.heuristic import fastest, rank
from nvrtc_kernels.ops.attention.forward.kernel import DECODING, AttentionKernel, Operands, Path
from nvrtc_kernels.ops.attention.forward.paths import Shape, operands_of, path_of, paths
from nvrtc_kernels.ops.attention.options import MOST_DECODING_QUERIES
from nvrtc_kernels.ops.attention.passes.split_kv import SplitRule
from nvrtc_kernels.ops.attention.problem import Problem
from nvrtc_kernels.ops.attention.tiling import packed_heads
from nvrtc_kernels.ops.families import Families

FAMILIES = Families[AttentionKernel](families)

_TUNING_EXTRAS = ((64, 128), (128, 64), (128, 176), (192, 64))  # the heuristic never picks them

# Under `batch_invariant`. A larger tile's partial results cost more, so it has fewer splits.
_INVARIANT_DECODE_SPLITS, _INVARIANT_SPLITS = SplitRule(16, 4096), SplitRule(4, 4096)
_SHORT_QUERIES = 2

Kernels = tuple[AttentionKernel, ...]


class Launch(NamedTuple):
    kernel: AttentionKernel
    rule: SplitRule


def choose(
    spec: AttentionFields, config: AttentionConfig, problem: Problem, target: Target
) -> list[Launch]:
    queries = min(problem.seq_q, problem.options.get("max_len_q", problem.seq_q))
    group = packed_heads(problem, spec.dropout) if problem.heads else 1
    shape = Shape(problem.batch * problem.heads, queries, problem.seq_kv, group)
    # Neither is ever copied. A copy of a bias would be Sq x Skv.
    tensors = [problem.views[x] for x in "kv"] if problem.page_size else [problem.bias]
    is_aligned = all(x and tma_can_read(x) for x in tensors)

    def kernel_for(shape: Shape) -> AttentionKernel:
        kernels = _kernels(spec, path_of(spec, shape, is_aligned), config, target)
        if kernels[0].operands.is_split_kv:  # its choice is one comparison, and quicker to replay
            return rank(kernels, shape, target)[0]
        return kernels[computed(partial(fastest, kernels, target), *shape)]

    if not spec.batch_invariant:
        rule = SplitRule(config.split_kv or MOST_SPLITS, likely_len_q=queries)
        if problem.packed and queries <= problem.batch and not problem.options.get("max_len_q"):
            shape = shape._replace(seq_q=1)  # as many tokens as sequences are likely to be one each
        return [Launch(kernel_for(shape), rule)]

    # A sequence's own lengths decide its kernel and its splits. Only short queries are split.
    short = kernel_for(shape._replace(seq_q=1))
    most_len_q, rule = _SHORT_QUERIES, _INVARIANT_SPLITS
    if short.is_decode:
        most_len_q, rule = max(decode.ROWS // group, 1), _INVARIANT_DECODE_SPLITS
    if queries <= most_len_q:
        return [Launch(short, rule._replace(likely_len_q=most_len_q))]
    return [
        Launch(
            kernel_for(shape),
            rule._replace(most_splits=1, likely_len_q=queries, least_len_q=most_len_q + 1),
        ),
        Launch(short, rule._replace(likely_len_q=most_len_q, most_len_q=most_len_q)),
    ]


def reachable(
    spec: AttentionFields, config: AttentionConfig, target: Target
) -> list[AttentionKernel]:
    """All that `choose` can return, on any card, the likeliest first."""
    shape, found = _typical_shape(spec), []
    exact = all(isinstance(n, int) for n in (spec.batch, spec.heads, spec.seq_q, spec.seq_kv))
    likeliest = path_of(spec, shape)
    for path in sorted(paths(spec), key=lambda path: path is not likeliest):
        kernels = _kernels(spec, path, config, target)
        ranked = rank(kernels, shape, target)
        if exact and not ranked[0].operands.is_split_kv:
            chosen = {rank(kernels, shape, card)[0] for card in every_card(target)}
            ranked = [each for each in ranked if each in chosen]
        found += ranked
    return list(dict.fromkeys(found))


def candidates(spec: AttentionFields, target: Target) -> list[AttentionConfig]:
    """The heuristic's ranking, and then what only tuning tries."""
    shape = _typical_shape(spec)
    path = path_of(spec, shape)
    if spec.batch_invariant:  # a tuned tile would change the bits at some sizes
        return [AttentionConfig(family=FAMILIES.choose(None, target).family)]
    kernels = rank(_kernels(spec, path, AttentionConfig(), target), shape, target)
    if path is Path.DECODE:
        others = rank(_kernels(spec, Path.SPLIT_KV, AttentionConfig(), target), shape, target)
        kernels = list(dict.fromkeys(kernels + others))
    last, configs = kernels[-1], []
    for tile in _TUNING_EXTRAS:
        with suppress(SpecError):
            extra = last.configure(last.operands, tile, None, target)
            is_new = extra not in kernels
            kernels += [extra] * (is_new and not extra.may_spill)
    for kernel in kernels:
        with suppress(SpecError):  # its config must be accepted, and lead back to it
            configs += [kernel.config] * (_kernels(spec, path, kernel.config, target) == (kernel,))
    return configs or [AttentionConfig(family=last.family)]


def _typical_shape(spec: AttentionFields) -> Shape:
    batch, heads, seq_q, seq_kv = spec._typical_shape
    shared = [clamp(heads, getattr(spec, name)) for name in ("heads_k", "heads_v")]
    return Shape(batch * heads, seq_q, seq_kv, 1 if spec.dropout else heads // max(*shared, 1))


def _kernels(spec: AttentionFields, path: Path, config: AttentionConfig, target: Target) -> Kernels:
    """A config must suit the kernel of a long call. Any other that it does not suit ignores it."""
    family = FAMILIES.choose(config.family, target)
    family = family.for_wide_heads() if spec._is_wide else family
    family = family.for_decoding() if config.tile and config.tile[0] == decode.ROWS else family
    if spec.batch_invariant and (config.tile or config.split_kv):
        raise SpecError("batch_invariant fixes the tile and the splits. Leave them out of config.")
    long_path = path_of(spec, Shape(1, MOST_DECODING_QUERIES + 1, 1))
    of_long = _fitting(spec, long_path, family, target)
    kernels = _configured(family, of_long, config, target)
    if path in DECODING and not config.tile and not family.is_decode:
        family, config = family.for_decoding(), AttentionConfig()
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
