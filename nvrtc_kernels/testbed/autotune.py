"""Finds a spec's fastest config on this GPU, and stores it for later calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from nvrtc_kernels.core.errors import DeviceError, Error, SpecError
from nvrtc_kernels.core.spec import Spec, config_table, require_spec
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.plans import tuning
from nvrtc_kernels.plans.build import build_each
from nvrtc_kernels.plans.dispatch import forget_all_forms
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.runtime.device import Device, current_device
from nvrtc_kernels.testbed.check import judge
from nvrtc_kernels.testbed.staging import Staged
from nvrtc_kernels.testbed.timing import time_launches


@dataclass
class Trial:
    config: Any  # None stands for the defaults, which vary within a range
    times: list[float] = field(default_factory=list)  # at each size tried
    fault: str | None = None

    @property
    def seconds(self) -> float | None:
        """The geometric mean over the sizes, or None if it failed."""
        return None if self.fault else geometric_mean(self.times)

    def __str__(self) -> str:
        fields = config_table(self.config).items() if self.config else ()
        name = " ".join(f"{key}={value}" for key, value in fields) or "the defaults"
        if self.seconds is None:
            return f"Failed        {name}\n    {self.fault}"
        return f"{self.seconds * 1e6:9.1f} us  {name}"


@dataclass(frozen=True)
class Tuning:
    """Print it for a table."""

    trials: tuple[Trial, ...]  # fastest first, then those that failed
    path: Path  # of the record

    @property
    def config(self) -> Any:
        return self.trials[0].config

    def __str__(self) -> str:
        return "\n".join(map(str, self.trials))


def autotune(
    spec: Spec, configs: Iterable[Any] | None = None, *, jobs: int | None = None, **options: Any
) -> Tuning:
    """Builds `configs` in parallel, checks and times each, and stores the fastest that is right.

    They default to the spec's candidates, less the `collective` family's. Later calls within the
    spec that pass no config use the winner, in any process that shares the cache.
    `options` are those of `check`.
    """
    require_spec(spec)
    device = current_device()
    device.require_ampere()
    tried = default_candidates(spec, device.target) if configs is None else list(configs)
    for config in tried:
        spec._check_config(config)
    samples = list(spec._samples(np.random.default_rng(0), **options))
    if not tried or all(sample.exact for sample in samples):
        raise SpecError("There is nothing to time. Give at least one config, on normal data.")
    # An empty config picks as the defaults do, whatever was tuned before.
    defaults = spec._config_type()
    has_range = len({sample.spec for sample in samples}) > 1
    trials = [Trial(config or defaults) for config in dict.fromkeys(tried + [None] * has_range)]

    faults = build_each(spec, device.target, [trial.config for trial in trials], jobs)
    for trial, fault in zip(trials, faults, strict=True):
        trial.fault = str(fault) if fault else None
    for sample in samples:
        _try(spec, Staged(sample, device), [t for t in trials if not t.fault], device)

    for trial in trials:
        trial.config = None if trial.config == defaults else trial.config
    trials.sort(key=lambda trial: trial.seconds or float("inf"))
    if trials[0].seconds is None:
        raise Error("No config passed, so nothing is stored.\n" + "\n".join(map(str, trials)))
    path = tuning.store(spec, device.name, trials[0].config, trials[0].seconds)
    forget_all_forms()
    return Tuning(tuple(trials), path)


def default_candidates(spec: Spec, target: Target) -> list[Any]:
    """The `collective` family's kernels take a minute each to build, so they must be asked for."""
    return [config for config in spec._candidates(target) if config.family != "collective"]


def _try(spec: Spec, staged: Staged, trials: list[Trial], device: Device) -> None:
    references, passed = spec._reference(staged.sample), []
    for trial in trials:
        try:
            launch = staged.bind(Plan(spec, trial.config))
            case = judge(staged, launch, references)
        except DeviceError:  # the context may be lost
            raise
        except Error as error:
            trial.fault = str(error)
            continue
        if case.passed:
            passed.append((trial, launch))
        else:
            trial.fault = str(case).removeprefix("Failed  ")
    # Small integers draw less power than real data, and so run faster.
    if passed and not staged.sample.exact:
        times = time_launches([launch for _, launch in passed], device)
        for (trial, _), seconds in zip(passed, times, strict=True):
            trial.times.append(seconds)
