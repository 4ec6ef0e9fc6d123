"""Each operator's flags, which every command that takes a problem shares."""

import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer import Option

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.testbed.suite import Problem

Extent = Annotated[Any, Option(parser=str, metavar="EXTENT", help="As 512, 1..4096 or any.")]
Layout = Annotated[str, Option(help="row or col.")]
Family = Annotated[str | None, Option(help="The kernel family.")]
Stages = Annotated[int | None, Option(help="Slots in the shared-memory ring.")]


def gemm(
    m: Extent = "any",
    n: Extent = "any",
    k: Extent = "any",
    batch: Annotated[Any, Option("--batch", "--l", parser=str, metavar="EXTENT")] = "1",
    dtype: Annotated[str, Option(help="Of a and b: fp16 or bf16.")] = "bf16",
    out_dtype: Annotated[str | None, Option(help="fp16, bf16 or fp32; else --dtype.")] = None,
    layout_a: Layout = "row",
    layout_b: Layout = "col",
    layout_c: Annotated[str | None, Option(help="row or col; else --layout-d.")] = None,
    layout_d: Layout = "row",
    alpha: float = 1.0,
    beta: float = 0.0,
    family: Family = None,
    tile: Annotated[str | None, Option(help="As 128x256x64.")] = None,
    stages: Stages = None,
    cluster: Annotated[str | None, Option(help="As 2x1.")] = None,
) -> Problem:
    """alpha * a @ b + beta * c."""
    spec = GemmSpec(
        m,
        n,
        k,
        batch=batch,
        dtype=dtype,
        out_dtype=out_dtype,
        layout_a=layout_a,
        layout_b=layout_b,
        layout_d=layout_d,
    )
    config = GemmConfig(
        family=family, tile=_sizes(tile, "tile"), stages=stages, cluster=_sizes(cluster, "cluster")
    )
    return Problem(spec, config, {"alpha": alpha, "beta": beta, "layout_c": layout_c})


def add_operators(app: typer.Typer, action: Callable[..., None]) -> None:
    """Gives `app` a command for each operator. `action` takes the problem, then its own flags."""
    for read_problem in (gemm,):
        app.command(read_problem.__name__, help=read_problem.__doc__)(_join(read_problem, action))


def _join(read_problem: Callable[..., Problem], action: Callable[..., None]) -> Callable[..., None]:
    problem_flags = signature(read_problem).parameters
    _, *own_flags = signature(action).parameters.values()

    def command(**flags: Any) -> None:
        action(read_problem(**{name: flags.pop(name) for name in problem_flags}), **flags)

    flags = [*problem_flags.values(), *own_flags]
    joined = Signature([flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags])
    vars(command)["__signature__"] = joined
    return command


def _sizes(text: str | None, flag: str) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,9}( *[xX,] *[0-9]{1,9})+", text.strip()):
        raise SpecError(f"--{flag} is {text!r}. Give whole numbers joined by x, such as 2x1.")
    return tuple(map(int, re.findall(r"[0-9]+", text)))
