"""Runs a spec on random problems, and compares the results with its host reference."""

import shlex
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nvrtc_kernels.core.fields import parse_count
from nvrtc_kernels.core.spec import Reference, Spec, require_spec
from nvrtc_kernels.plans.launch import Launch
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.runtime.device import current_device
from nvrtc_kernels.testbed.compare import Comparison, compare
from nvrtc_kernels.testbed.staging import Staged


@dataclass(frozen=True)
class Case:
    label: str
    results: tuple[Comparison, ...]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    def __str__(self) -> str:
        if not self.passed:
            faults = (f"\n    {line}" for result in self.results for line in result.faults())
            return f"Failed  {self.label}{''.join(faults)}"
        error = max(result.largest_error for result in self.results)
        detail = f"largest error {error:.0%} of the tolerance" if error else "exact"
        return f"Passed  {self.label}: {detail}"


@dataclass(frozen=True)
class Report:
    """True if every case passed. Print it for the details."""

    cases: tuple[Case, ...]
    command: str  # repeats this check

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        repeat = [] if self.passed else [f"To repeat: {self.command}"]
        return "\n".join([*map(str, self.cases), *repeat])


def check(spec: Spec, config: Any = None, *, seed: int = 0, **options: Any) -> Report:
    """Checks the spec's kernels on the current GPU, at a few points of any range.

    `options` are the operator's launch arguments: for a GEMM, `alpha`, `beta`, `layout_c`,
    and `integers` to leave out the normal data.
    For attention, `scale`, `align`, the window's `left` and `right`, and `padded`.
    """
    require_spec(spec)
    plan = Plan(spec, config)
    rng = np.random.default_rng(parse_count(seed, "seed", least=0))
    device = current_device()
    cases = []
    for sample in spec._samples(rng, **options):
        staged = Staged(sample, device)
        cases.append(judge(staged, staged.bind(plan), spec._reference(sample)))
    return Report(tuple(cases), check_command(spec, config, seed=seed, **options))


def judge(staged: Staged, launch: Launch, references: dict[str, Reference]) -> Case:
    for result in staged.results.values():
        result.poison()
    launch()
    comparisons = (
        compare(name, result.read(), references[name], result.guards_intact())
        for name, result in staged.results.items()
    )
    return Case(staged.sample.label, tuple(comparisons))


def check_command(spec: Spec, config: Any, **options: Any) -> str:
    tiling = asdict(config) if config else {}
    flags = {**spec._table(), **tiling, **options}
    words = ["nvrtc-kernels", "check", spec._operator.replace("_", "-")]
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is False and name in tiling:  # there, unset means that it is chosen
            words.append(flag.replace("--", "--no-"))
        elif isinstance(value, dict):
            words += [f"{flag.removesuffix('s')}={key}={each}" for key, each in value.items()]
        elif isinstance(value, tuple):
            joint = "," if isinstance(value[0], str) else "x"
            words.append(f"{flag}={joint.join(map(str, value))}")
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return shlex.join(words)
