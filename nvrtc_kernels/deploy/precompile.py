"""Builds every kernel that a set of specs can need."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import Error, SpecError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.spec import Spec, require_spec
from nvrtc_kernels.core.targets import Target, parse_target
from nvrtc_kernels.deploy.manifest import MOST_SPECS, Manifest, read_manifest
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.render import Unit, render
from nvrtc_kernels.plans.candidates import target_or_default

_FAILURES_SHOWN = 10


def precompile(
    specs: Any,
    target: Any = None,
    jobs: int | None = None,
    executor: Executor | None = None,
) -> list[Kernel]:
    """Warms the cache, with no GPU, so that no call within these specs compiles.

    `specs` is a manifest's path, a spec, or a list of specs and (spec, config) pairs. `target` is
    one or a list; by default the manifest's, or else the GPU's, or with none "sm_90a". Kernels are
    compiled in `jobs` processes, or on `executor`. A spec that fails does not stop the rest: it
    raises at the end.
    """
    warming = Warming(_as_manifest(specs), target)
    kernels = [kernel for kernel in warming.run(jobs, executor) if kernel]
    if warming.failures:
        shown = "".join(f"\n{what}: {why}" for what, why in warming.failures[:_FAILURES_SHOWN])
        first = warming.failures[0][1]
        raise type(first)(
            f"{len(warming.failures)} failed, and the rest are built.{shown}"
        ) from first
    return kernels


@dataclass
class Warming:
    """The kernels that a manifest needs, and what has failed so far."""

    manifest: Manifest
    target: Any
    units: list[Unit] = field(init=False)
    failures: list[tuple[str, Error]] = field(init=False)

    def __post_init__(self) -> None:
        given = self.target or self.manifest.targets or target_or_default(None).name
        names = given if isinstance(given, list | tuple) else [given]
        self.targets = list(dict.fromkeys(map(parse_target, names)))
        self.failures = list(self.manifest.unsupported)
        self._needed_by: dict[tuple[Variant, Target], str] = {}
        for target in self.targets:
            self._add_variants(target)
        self.units = [render(variant, target.architecture) for variant, target in self._needed_by]

    def run(self, jobs: int | None, executor: Executor | None = None) -> Iterator[Kernel | None]:
        """Yields once for each unit, as it ends: None if it failed."""
        labels = list(self._needed_by.values())
        with closing(get_kernels(self.units, jobs, executor)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, Kernel) and outcome.path is None:
                    remedy = f"Set {settings.CACHE} to a writable folder."
                    outcome = Error(f"{outcome.name} could not be stored. {remedy}")
                if isinstance(outcome, Error):
                    self.failures.append((labels[index], outcome))
                yield None if isinstance(outcome, Error) else outcome

    def _add_variants(self, target: Target) -> None:
        @cache
        def most_variants(widest: Spec, config: Any) -> list[Variant]:
            return widest._variants(target, config)

        for spec, config in dict.fromkeys(self.manifest.entries):
            try:
                # A long manifest soon has all there are, and then need not rank each of its shapes.
                most = most_variants(spec._widest(), config)
                if any((variant, target) not in self._needed_by for variant in most):
                    for variant in spec._variants(target, config):
                        self._needed_by.setdefault((variant, target), _label(spec, config, target))
            except Error as error:
                self.failures.append((_label(spec, config, target), error))


def _label(spec: Spec, config: Any, target: Target) -> str:
    heading, *lines = spec._manifest_entry(config).splitlines()
    return f"{heading} {', '.join(lines)}, for {target.name}"


def _as_manifest(specs: Any) -> Manifest:
    if isinstance(specs, str | os.PathLike):
        return read_manifest(Path(specs))
    given = list(islice(specs, MOST_SPECS + 1)) if isinstance(specs, Iterable) else [specs]
    if len(given) > MOST_SPECS:
        raise SpecError(f"There are more than {MOST_SPECS:,} specs. Use ranges.")
    entries = [x if isinstance(x, tuple) and len(x) == 2 else (x, None) for x in given]
    for spec, config in entries:
        require_spec(spec)
        spec._check_config(config)
    return Manifest(entries=entries)
