"""Builds a spec's kernels. Given a target, this needs no GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from nvrtc_kernels.core.errors import CacheMissError, Error, SpecError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.spec import Spec, require_spec
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.plans.candidates import resolve_target


def build(
    spec: Spec, target: str | None = None, config: Any = None, *, jobs: int | None = 1
) -> list[Kernel]:
    """Every kernel that a call within the spec can need, the likeliest first.

    Each comes from the cache, or is compiled into it. `target` defaults to the current GPU.
    `config` may also be an index into `candidates(spec)`, "all" of those, or a list. `jobs` is the
    number of processes that compile, or None for one to a core.
    """
    require_spec(spec)
    resolved = resolve_target(target)
    wanted: dict[Variant, Any] = {}
    for each in _configs(spec, resolved, config):
        wanted |= dict.fromkeys(spec._variants(resolved, each), each)
    return _build(wanted, spec, resolved, jobs)


def build_variant(variant: Variant, spec: Spec, target: Target, config: Any) -> Kernel:
    return _build({variant: config}, spec, target, jobs=1)[0]


def build_variants(
    variants: list[Variant], spec: Spec, target: Target, config: Any
) -> list[Kernel]:
    """Those of one call, side by side. They are too few to be worth starting processes for."""
    build_one = partial(build_variant, spec=spec, target=target, config=config)
    if len(variants) == 1:
        return [build_one(variants[0])]
    with ThreadPoolExecutor(len(variants)) as pool:
        return list(pool.map(build_one, variants))


def build_each(
    spec: Spec, target: Target, configs: list[Any], jobs: int | None
) -> list[Error | None]:
    """Builds them all together, and returns each one's fault."""
    faults: list[Error | None] = [None] * len(configs)
    users: dict[Variant, list[int]] = {}
    for position, config in enumerate(configs):
        try:
            for variant in spec._variants(target, config):
                users.setdefault(variant, []).append(position)
        except Error as error:
            faults[position] = error
    positions = list(users.values())
    units = [render(x, target.architecture, spec._summary(configs[users[x][0]])) for x in users]
    for index, outcome in get_kernels(units, jobs):
        if isinstance(outcome, Error):
            for position in positions[index]:
                faults[position] = outcome
    return faults


def _configs(spec: Spec, target: Target, given: Any) -> list[Any]:
    if isinstance(given, list):
        return [config for each in given for config in _configs(spec, target, each)]
    if isinstance(given, str) and given == "all":
        return spec._candidates(target)
    if isinstance(given, int) and not isinstance(given, bool):
        ranked = spec._candidates(target)
        if not 0 <= given < len(ranked):
            raise SpecError(f"config is {given}. Give an index from 0 to {len(ranked) - 1}.")
        return [ranked[given]]
    spec._check_config(given)
    return [given]


def _build(
    wanted: dict[Variant, Any], spec: Spec, target: Target, jobs: int | None
) -> list[Kernel]:
    kernels, configs = {}, list(wanted.values())
    units = [render(x, target.architecture, spec._summary(config)) for x, config in wanted.items()]
    with closing(get_kernels(units, jobs)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, CacheMissError):
                entry = spec._manifest_entry(configs[index])
                raise CacheMissError(
                    f"{outcome} Add this to a manifest, and precompile it:\n\n{entry}"
                )
            if isinstance(outcome, Error):
                raise outcome
            kernels[index] = outcome
    return [kernels[index] for index in range(len(units))]
