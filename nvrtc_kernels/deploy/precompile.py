"""Builds every kernel that a set of specs can need, into the cache or a bundle."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import Error, SpecError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.spec import Spec, require_spec
from nvrtc_kernels.core.targets import Target, parse_target
from nvrtc_kernels.deploy.bundling import require_bundle_path, write_bundle
from nvrtc_kernels.deploy.manifest import MOST_SPECS, Manifest, manifest_text, read_manifest
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.cache import share
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.plans import tuning
from nvrtc_kernels.plans.candidates import target_or_default

_FAILURES_SHOWN = 10


def precompile(
    specs: Any,
    target: Any = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    *,
    bundle: str | os.PathLike[str] | None = None,
) -> list[Kernel]:
    """Warms the cache, with no GPU, so that no call within these specs compiles.

    `specs` is the path of a manifest or a bundle, a spec, or a list of specs and (spec, config)
    pairs. `target` is one or a list; by default the manifest's, or else the GPU's, or with none
    "sm_90a". Kernels are compiled in `jobs` processes, or on `executor`. A spec that fails does not
    stop the rest: it raises at the end. If none fails, they are all written to the file `bundle`.
    """
    warming = Warming(_as_manifest(specs), target, bundle)
    kernels = [kernel for kernel in warming.run(jobs, executor) if kernel]
    warming.raise_failures()
    return kernels


def precompile_with_progress(specs: Any) -> list[Kernel]:
    warming = Warming(_as_manifest(specs), None)
    kernels = warming.run_with_progress(None)
    warming.raise_failures()
    return kernels


class Warming:
    """The kernels that a manifest needs, its tuned ones included, and what has failed so far."""

    def __init__(self, manifest: Manifest, target: Any, bundle: Any = None) -> None:
        given = target or manifest.targets or target_or_default(None).name
        names = given if isinstance(given, list | tuple) else [given]
        self.manifest = manifest
        self.targets = list(dict.fromkeys(map(parse_target, names)))
        self.bundle = None if bundle is None else require_bundle_path(bundle)
        self.failures = list(manifest.unsupported)
        self.records = self._find_records()
        self._needed_by: dict[tuple[Variant, Target], str] = {}
        for each in self.targets:
            self._add_variants(each)
        self.units = [
            render(variant, each.architecture, label)
            for (variant, each), label in self._needed_by.items()
        ]

    def run(self, jobs: int | None, executor: Executor | None = None) -> Iterator[Kernel | None]:
        """Yields once for each unit, as it ends: None if it failed."""
        built: dict[int, Kernel] = {}
        with closing(get_kernels(self.units, jobs, executor)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, Error):
                    self._fail(index, outcome)
                else:
                    built[index] = outcome
                    share(self.units[index])
                yield built.get(index)
        if self.bundle is None:
            self._require_stored(built)
        elif not self.failures:
            text = manifest_text(self.manifest.entries, [each.name for each in self.targets])
            # A bundle's own records are all kept, even those that this release cannot read.
            records = self.manifest.tuning | {x.name: x.content for x in self.records}
            write_bundle(self.bundle, list(built.values()), text, records)

    def run_with_progress(self, jobs: int | None, executor: Executor | None = None) -> list[Kernel]:
        """The bar is drawn in a terminal or a notebook, and nowhere else."""
        from rich import console, progress  # which take a while to import

        stderr = console.Console(stderr=True)
        columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
        is_watched = stderr.is_terminal or stderr.is_jupyter
        with progress.Progress(*columns, console=stderr, disable=not is_watched) as bar:
            built = bar.track(self.run(jobs, executor), len(self.units), description="Building")
            return list(filter(None, built))

    def raise_failures(self) -> None:
        if self.failures:
            shown = "".join(f"\n{what}: {why}" for what, why in self.failures[:_FAILURES_SHOWN])
            first = self.failures[0][1]
            message = f"{len(self.failures)} failed, and the rest are built.{shown}"
            raise type(first)(message) from first

    def _find_records(self) -> list[tuning.Record]:
        @cache
        def records_like(widest: Spec) -> list[tuning.Record]:
            return tuning.records_like(widest, others=self.manifest.tuning)

        specs = (spec for spec, config in self.manifest.entries if config is None)
        found = (x for s in specs for x in records_like(s._widest()) if tuning.overlaps(x.spec, s))
        return list(dict.fromkeys(found))

    def _add_variants(self, target: Target) -> None:
        @cache
        def most_variants(widest: Spec, config: Any) -> list[Variant]:
            return widest._variants(target, config)

        def add(spec: Spec, config: Any) -> None:
            # A long manifest soon has all there are, and then need not rank each of its shapes.
            most = most_variants(spec._widest(), config)
            if any((variant, target) not in self._needed_by for variant in most):
                for variant in spec._variants(target, config):
                    self._needed_by.setdefault((variant, target), spec._summary(config))

        for spec, config in dict.fromkeys(self.manifest.entries):
            try:
                add(spec, config)
            except Error as error:
                self.failures.append((f"{spec._summary(config)}, for {target.name}", error))
        for record in self.records:
            with suppress(Error):  # it was tuned on a GPU of another kind
                if record.config:
                    add(record.spec, record.config)

    def _require_stored(self, built: dict[int, Kernel]) -> None:
        for index, kernel in built.items():
            if kernel.path is None:
                remedy = f"Set {settings.CACHE} to a writable folder."
                self._fail(index, Error(f"{kernel.name} could not be stored. {remedy}"))
            elif not kernel.path.exists():
                remedy = f"Raise {settings.CACHE_LIMIT}, or write a bundle."
                self._fail(index, Error(f"{kernel.name} was evicted by later ones. {remedy}"))

    def _fail(self, index: int, error: Error) -> None:
        unit = self.units[index]
        self.failures.append((f"{unit.purpose}, for {unit.target}", error))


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
