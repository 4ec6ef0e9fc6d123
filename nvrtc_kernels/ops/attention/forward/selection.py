"""Which kernels an attention spec can need, and which of them a call gets. It names no family."""

from contextlib import suppress
from functools import cache, partial

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import clamp
from nvrtc_kernels.core.program import tma_can_read
from nvrtc_kernels.core.symbols import computed
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.fields import AttentionFields
from nvrtc_kernels.ops.attention.forward import families
from nvrtc_kernels.ops.attention.forward.heuristic import fastest, rank
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, Operands, Path
from nvrtc_kernels.ops.attention.forward.paths import Shape, operands_of, path_of, paths
from nvrtc_kernels.ops.attention.options import MOST_DECODING_QUERIES
from nvrtc_kernels.ops.attention.problem import Problem
from nvrtc_kernels.ops.attention.tiling import packed_heads
from nvrtc_kernels.ops.families import Families

FAMILIES = Families[AttentionKernel](families)

_TUNING_EXTRAS = ((64, 128), (128, 64), (128, 176), (192, 64))  # the heuristic never picks them

Kernels = tuple[AttentionKernel, ...]


def choose(
    spec: AttentionFields, config: AttentionConfig, problem: Problem, target: Target
) -> AttentionKernel:
    queries = problem.seq_q
    if problem.packed:  # as many tokens as sequences are taken to be one each
        guess = 1 if queries <= problem.batch else queries
        queries = min(queries, problem.options.get("max_len_q", guess))
    group = packed_heads(problem, spec.dropout) if problem.heads else 1
    shape = Shape(problem.batch * problem.heads, queries, problem.seq_kv, group)
    # Any other bias is read element by element, because a copy of it would be Sq x Skv.
    path = path_of(spec, shape, can_stage=bool(problem.bias and tma_can_read(problem.bias)))
    kernels = _kernels(spec, path, config, target)
    if path is Path.SPLIT_KV:  # its choice is one comparison, which is quicker to replay
        return rank(kernels, shape, target)[0]
    return kernels[computed(partial(fastest, kernels, target), *shape)]


def reachable(
    spec: AttentionFields, config: AttentionConfig, target: Target
) -> list[AttentionKernel]:
    """All that `choose` can return, on any card, the likeliest first."""
    shape, found = _typical_shape(spec), []
    exact = all(isinstance(n, int) for n in (spec.batch, spec.heads, spec.seq_q, spec.seq_kv))
    for path in paths(spec):
        kernels = _kernels(spec, path, config, target)
        ranked = rank(kernels, shape, target)
        if exact and path is not Path.SPLIT_KV:
            chosen = {rank(kernels, shape, card)[0] for card in every_card(target)}
            ranked = [each for each in ranked if each in chosen]
        found += ranked
    return found


def candidates(spec: AttentionFields, target: Target) -> list[AttentionConfig]:
    """The heuristic's ranking, and then what only tuning tries."""
    shape = _typical_shape(spec)
    path = path_of(spec, shape, can_stage=True)
    kernels = rank(_kernels(spec, path, AttentionConfig(), target), shape, target)
    first, configs = kernels[0], []
    for tile in _TUNING_EXTRAS:
        with suppress(SpecError):
            extra = first.configure(first.operands, tile, None, target)
            kernels += [extra] * (extra not in kernels and not extra.may_spill)
    for kernel in kernels:
        with suppress(SpecError):  # its config must be accepted, and lead back to it
            configs += [kernel.config] * (_kernels(spec, path, kernel.config, target) == (kernel,))
    return configs or [AttentionConfig(family=first.family)]


def _typical_shape(spec: AttentionFields) -> Shape:
    batch, heads, seq_q, seq_kv = spec._typical_shape
    shared = [clamp(heads, getattr(spec, name)) for name in ("heads_k", "heads_v")]
    return Shape(batch * heads, seq_q, seq_kv, 1 if spec.dropout else heads // max(*shared, 1))


def _kernels(spec: AttentionFields, path: Path, config: AttentionConfig, target: Target) -> Kernels:
    """A config must suit the kernel of a long call. Any other that it does not suit ignores it."""
    family = FAMILIES.choose(config.family, target)
    long_path = path_of(spec, Shape(1, MOST_DECODING_QUERIES + 1, 1), can_stage=True)
    of_long, operands = (_fitting(spec, each, family, target) for each in (long_path, path))
    kernels = _configured(family, of_long, config, target)
    if operands == of_long:
        return kernels
    if path is Path.SPLIT_KV and not spec.bias:  # reading a bias directly takes more registers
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
