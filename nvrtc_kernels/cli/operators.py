"""Makes a command for each operator, from its flags and an action's."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Any

import typer

from nvrtc_kernels.cli import problems
from nvrtc_kernels.testbed.suite import Problem

_TUNABLE: list[Callable[..., Problem]] = [problems.gemm, problems.grouped_gemm, problems.attention]
_OTHERS: list[Callable[..., Problem]] = [
    problems.merge_attention,
    problems.quantize,
    problems.dequantize,
]


def add_operators(app: typer.Typer, action: Callable[..., None], tunable: bool = False) -> None:
    """Gives `app` a command for each operator. `action` takes the problem, then its own flags."""
    for read in _TUNABLE if tunable else _TUNABLE + _OTHERS:
        app.command(read.__name__.replace("_", "-"), help=read.__doc__)(_join(read, action))


def _join(read_problem: Callable[..., Problem], action: Callable[..., None]) -> Callable[..., None]:
    problem_flags = signature(read_problem).parameters
    _, *own_flags = signature(action).parameters.values()

    def command(**flags: Any) -> None:
        action(read_problem(**{name: flags.pop(name) for name in problem_flags}), **flags)

    flags = [*problem_flags.values(), *own_flags]
    joined = Signature([flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags])
    vars(command)["__signature__"] = joined
    return command
