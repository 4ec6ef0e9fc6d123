"""`check`: the testbed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from nvrtc_kernels.cli.gpu import CompileOnly, TargetOption, require_gpu_to_check
from nvrtc_kernels.cli.operators import add_operators
from nvrtc_kernels.cli.output import JsonFlag, finish, print_json, say
from nvrtc_kernels.cli.thread_gemm import thread_gemm
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.plans.build import build
from nvrtc_kernels.plans.candidates import target_or_default
from nvrtc_kernels.testbed.check import check, check_command
from nvrtc_kernels.testbed.suite import Problem, built_in_suite, expand, tour_fields

app = typer.Typer(rich_markup_mode=None)

Seed = Annotated[int, typer.Option(min=0, help="Of the random data.")]

# Whether a problem passed, with its details as JSON and as text.
Outcome = tuple[bool, dict[str, Any], str]


@app.callback(invoke_without_command=True)
def check_suite(
    context: typer.Context,
    seed: Seed = 0,
    compile_only: CompileOnly = False,
    target: TargetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare results with the host reference: for one problem, or else a built-in suite."""
    if context.invoked_subcommand is None:
        _check_all(built_in_suite(), seed, compile_only, target, as_json)
    elif seed or compile_only or as_json or target:
        raise SpecError(f"A flag stands before {context.invoked_subcommand!r}. Put it after.")


def check_one(
    problem: Problem,
    seed: Seed = 0,
    compile_only: CompileOnly = False,
    target: TargetOption = None,
    as_json: JsonFlag = False,
) -> None:
    _check_all(expand(problem), seed, compile_only, target, as_json)


add_operators(app, check_one, defaults=tour_fields)
app.command("thread-gemm")(thread_gemm)


def _check_all(
    problems: Sequence[Problem], seed: int, compile_only: bool, given: str | None, as_json: bool
) -> None:
    target = target_or_default(given)
    for problem in problems:  # a config that does not fit is bad input, with a GPU or without
        problem.spec._variants(target, problem.config)
    run: Callable[[Problem], Outcome] = partial(_compile, target=target.name)
    if not compile_only:
        run = partial(_run, seed=seed)
        require_gpu_to_check()
    if len(problems) > 1:
        _build_together(problems, target)
    reports = []
    for problem in problems:
        passed, details, text = run(problem)
        command = check_command(problem.spec, problem.config, seed=seed, **problem.options)
        reports.append({"command": command, "passed": passed, **details})
        if not as_json:
            say(command + "".join(f"\n  {line}" for line in text.splitlines()))
    all_passed = all(report["passed"] for report in reports)
    if as_json:
        print_json({"passed": all_passed, "launched": not compile_only, "problems": reports})
    elif compile_only:
        say("Everything compiled. Nothing was launched.")
    finish(all_passed)


def _build_together(problems: Sequence[Problem], target: Target) -> None:
    """This only saves time. A fault shows again when its problem is checked."""
    mains = {problem.spec._variants(target, problem.config)[0] for problem in problems}
    list(get_kernels([render(variant, target.architecture) for variant in mains]))


def _run(problem: Problem, seed: int) -> Outcome:
    report = check(problem.spec, problem.config, seed=seed, **problem.options)
    cases = [{"passed": case.passed, **asdict(case)} for case in report.cases]
    return report.passed, {"cases": cases}, str(report)


def _compile(problem: Problem, target: str) -> Outcome:
    names = [kernel.name for kernel in build(problem.spec, target, problem.config)]
    return True, {"kernels": names}, "\n".join(f"Built   {name}" for name in names)
