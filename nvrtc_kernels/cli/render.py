"""`render`: prints what a problem generates."""

from typing import Annotated

import typer

from nvrtc_kernels.cli.gpu import TargetOption
from nvrtc_kernels.cli.operators import add_operators
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.plans.build import build_variant
from nvrtc_kernels.plans.candidates import target_or_default
from nvrtc_kernels.testbed.suite import Problem

app = typer.Typer(
    help="Print a problem's main kernel as CUDA C++ or PTX.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def render_one(
    problem: Problem,
    ptx: Annotated[bool, typer.Option("--ptx", help="Compile, and print the PTX.")] = False,
    target: TargetOption = None,
) -> None:
    resolved = target_or_default(target)
    variant = problem.spec._variants(resolved, problem.config)[0]
    if ptx:
        print(build_variant(variant, problem.spec, resolved, problem.config).ptx)
    else:
        print(render(variant, resolved.architecture).source, end="")


add_operators(app, render_one)
