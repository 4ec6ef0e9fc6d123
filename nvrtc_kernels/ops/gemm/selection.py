"""Which kernels a GEMM spec can need, and which of them a call gets. It names no family."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from nvrtc_kernels.core.dtypes import E8M0, FP32, INT8
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.inputs import INDEXED
from nvrtc_kernels.core.extents import bounds
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.families import Families
from nvrtc_kernels.ops.gemm import families
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.epilogue import DEEPEST_INT8_SUM
from nvrtc_kernels.ops.gemm.fields import TYPICAL_EXTENT, GemmFields
from nvrtc_kernels.ops.gemm.folding import may_fold
from nvrtc_kernels.ops.gemm.heuristic import Choice, Heuristic
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.packed import PackedB
from nvrtc_kernels.ops.gemm.paths import Operands
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.gemm.reductions import join_variant
from nvrtc_kernels.ops.gemm.split_k import reduce_variant
from nvrtc_kernels.ops.quantize.lowering import dequantize_variant
from nvrtc_kernels.ops.weights import lowering as weights

FAMILIES = Families[GemmKernel](families)


def choose(spec: GemmFields, config: GemmConfig, shape: ProblemShape, target: Target) -> Choice:
    shape = _as_priced(spec, shape)
    best = heuristic_for(spec, config, shape, target).fastest(shape)
    return best._replace(kernel=best.kernel.within_pairs()) if target.is_partition else best


def for_orders(config: GemmConfig, packed: PackedB | None) -> GemmConfig:
    """On load, a's columns are put in the weights' order, and a pair may not share one."""
    if not (packed and packed.orders_differ):
        return config
    if config.dequantize == "on_load":
        raise UnsupportedError(
            "dequantize is 'on_load', but b's two matrices have different orders. Leave it out."
        )
    return replace(config, dequantize="ahead")


def _keeps_one_order(spec: GemmFields) -> bool:
    """Each kernel reduces a row in its own order, so batch invariance needs one for every M."""
    return spec._parts.reduces("n") and not spec._may_split


def _as_priced(spec: GemmFields, shape: ProblemShape) -> ProblemShape:
    if not _keeps_one_order(spec):
        return shape
    return shape._replace(m=TYPICAL_EXTENT, batch=spec._typical_batch)


def candidates(spec: GemmFields, target: Target) -> list[GemmConfig]:
    """The heuristic's ranking, and then what only tuning tries."""
    configs = []
    for dequantize in (None, "ahead", "on_load") if spec._converts_to else (None,):
        try:
            ranked = _ranked(spec, GemmConfig(dequantize=dequantize), spec._typical_shape, target)
        except SpecError:  # there is no such path
            continue
        kernels = [each.kernel for each in ranked]
        listed = [each.compiled for each in kernels]
        for operands in dict.fromkeys(each.operands for each in listed):
            for family in FAMILIES.running_on(target):
                extras = family.tuning_extras(spec, operands)
                kernels += [each for each in extras if each.compiled not in listed]
        also_unsplit = {each.kernel for each in ranked[:2] if each.splits > each.kernel.joined}
        for kernel in kernels:
            when = "on_load" if kernel.operands.converts else "ahead"
            configs.append(replace(kernel.config, dequantize=when if spec._converts_to else None))
            configs += [replace(configs[-1], split_k=1)] * (kernel in also_unsplit)
    return configs[:1] if _keeps_one_order(spec) else list(dict.fromkeys(configs))


def variants(spec: GemmFields, config: GemmConfig, target: Target) -> list[Variant]:
    """All that a call can need, on any card, the likeliest first."""
    may_differ = spec.ordered and spec._epilogue.paired and not config.dequantize
    configs = [config, *[replace(config, dequantize="ahead")] * may_differ]
    possible = [x for each in configs for x in _possible(spec, each, target)]
    ranked = _ranked(spec, config, spec._typical_shape, target)
    place = {id(each.kernel.variant): i for i, each in enumerate(ranked)}
    possible.sort(key=lambda each: place.get(id(each.kernel.variant), len(place)))
    is_deep = spec._dtypes[0] is INT8 and bounds(spec.k)[1] > DEEPEST_INT8_SUM
    kernels = [each.kernel for each in _distinct(possible)]
    split = _distinct(x for x in possible if x.kernel.can_split and (x.splits > 1 or is_deep))
    needed = [each.variant for each in kernels]
    needed += [reduce_variant(each.kernel.operands.epilogue) for each in split]
    needed += [variant for each in kernels for variant in _helpers(spec, each.operands)]
    return list(dict.fromkeys(needed))


def _possible(spec: GemmFields, config: GemmConfig, target: Target) -> Iterator[Choice]:
    """One shape is priced on every card. Over a range, any kernel of a path may win, or split K."""
    shape, (least, most) = spec._typical_shape, bounds(spec.m)
    most *= bounds(spec.batch)[1] if may_fold(spec) else 1
    if all(isinstance(getattr(spec, name), int) for name in spec._extents):
        folded = [shape._replace(m=most, batch=1)] * (most != least)
        for each in (_as_priced(spec, x) for x in (shape, *folded)):
            yield from heuristic_for(spec, config, each, target).on_any_card(each)
        return
    splits = (config.split_k or 2) if spec._may_split else 1
    for each in (_as_priced(spec, shape._replace(m=m)) for m in (shape.m, least, most)):
        yield from (Choice(x, splits) for x in heuristic_for(spec, config, each, target).kernels)


def _distinct(choices: Iterable[Choice]) -> list[Choice]:
    """The first choice of each compiled kernel."""
    first: dict[int, Choice] = {}
    for each in choices:
        first.setdefault(id(each.kernel.variant), each)  # equal variants are one object
    return list(first.values())


def heuristic_for(
    spec: GemmFields, config: GemmConfig, shape: ProblemShape, target: Target
) -> Heuristic:
    family = FAMILIES.choose(config.family, target)
    if (config.split_k or 1) > 1 and not (spec._may_split and family.has_split_k):
        raise SpecError(
            f"split_k is {config.split_k}. Leave it out: K is never split for groups, in the "
            "collective family, or with batch_invariant."
        )
    paths = tuple(family.paths(spec, config, shape))
    return _heuristic(family, paths, config, target, config.split_k if spec._may_split else 1)


@lru_cache(maxsize=1024)
def _heuristic(
    family: type[GemmKernel],
    paths: tuple[Operands, ...],
    config: GemmConfig,
    target: Target,
    splits: int | None,
) -> Heuristic:
    flat = replace(config, cluster=config.cluster and config.cluster[:2])
    kernels = [kernel for path in paths for kernel in family.kernels(path, flat, target)]
    return Heuristic(_with_joins(kernels, config.cluster, splits), target, splits)


def _with_joins(
    kernels: list[GemmKernel], cluster: tuple[int, ...] | None, splits: int | None
) -> list[GemmKernel]:
    """Adds their launches in clusters along K. A given cluster holds, as graph updates need."""
    if cluster is None:
        joining = [each for each in kernels if each.most_joined_splits > 1]
        joins = [replace(each, joined=each.most_joined_splits) for each in joining]
        return kernels + [each for each in joins if splits in (None, each.joined)]
    if len(cluster) == 2:
        return kernels
    most = max(each.most_joined_splits for each in kernels) if splits in (None, cluster[2]) else 1
    if cluster[2] > most:
        raise SpecError(
            f"cluster is {cluster}. With this tile and split_k, its third number is at most {most}."
        )
    return [replace(x, joined=cluster[2]) for x in kernels if cluster[2] <= x.most_joined_splits]


def _ranked(
    spec: GemmFields, config: GemmConfig, shape: ProblemShape, target: Target
) -> list[Choice]:
    """Each compiled kernel at its best, the fastest first."""
    shape = _as_priced(spec, shape)
    return _distinct(heuristic_for(spec, config, shape, target).rank(shape))


def _helpers(spec: GemmFields, operands: Operands) -> list[Variant]:
    """The copies and conversions that a call may need."""
    given, epilogue = spec._dtypes[:2], spec._epilogue
    taken = [operands.dtype_a, operands.dtype_b][:: -1 if operands.epilogue.transposed else 1]
    if scheme := spec._scheme:
        on_load = [weights.permute_variant(given[0].bits)] * scheme.ordered
        helpers = on_load if operands.packed else weights.dequantize_variants(scheme, given[0])
    else:
        pairs = zip(given, taken, strict=True)
        helpers = [dequantize_variant(x, y) for x, y in pairs if x is not y]
    bare = [x.dtype for _, x in epilogue.inputs if x.axes and INDEXED not in x.axes]
    helpers += [copy_variant(dtype, dtype) for dtype in (*taken, *spec._result_dtypes, *bare)]
    helpers += [join_variant(epilogue, each) for each in epilogue.reductions]
    helpers += [copy_variant(dtype, epilogue.c_dtype) for dtype in spec._c_dtypes]
    if any(x and FP32 in x.scale_dtypes for x in spec._formats):
        helpers += [copy_variant(E8M0, FP32), copy_variant(FP32, FP32)]
    return helpers
