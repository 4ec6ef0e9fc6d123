"""Each operator's flags, which every command that takes a problem shares."""

import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer import Option

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.testbed.suite import Problem

Extent = Annotated[Any, Option(parser=str, metavar="EXTENT", help="As 512, 1..4096 or any.")]
Layout = Annotated[str, Option(help="row or col.")]
OutDType = Annotated[str | None, Option(help="fp16, bf16 or fp32; else --dtype.")]
Width = Annotated[int | None, Option(min=0, help="The window's width on this side.")]
Family = Annotated[str | None, Option(help="The kernel family.")]
Stages = Annotated[int | None, Option(help="Slots in the shared-memory ring.")]


def gemm(
    m: Extent = "any",
    n: Extent = "any",
    k: Extent = "any",
    batch: Annotated[Any, Option("--batch", "--l", parser=str, metavar="EXTENT")] = "1",
    dtype: Annotated[str, Option(help="Of a and b: fp16 or bf16.")] = "bf16",
    out_dtype: OutDType = None,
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


def attention(
    head_dim: int = 128,
    head_dim_v: Annotated[int | None, Option(help="Else --head-dim.")] = None,
    dtype: Annotated[str, Option(help="Of q, k and v: fp16 or bf16.")] = "bf16",
    out_dtype: OutDType = None,
    batch: Extent = "any",
    heads: Extent = "any",
    heads_k: Extent = "any",
    heads_v: Extent = "any",
    seq_q: Extent = "any",
    seq_kv: Extent = "any",
    causal: Annotated[bool, Option("--causal", help="Hide the keys past the diagonal.")] = False,
    align: Annotated[str | None, Option(help="top_left or bottom_right; else either.")] = None,
    window: Annotated[bool, Option("--window", help="Random, unless a width is given.")] = False,
    left: Width = None,
    right: Width = None,
    padded: Annotated[bool, Option("--padded", help="Random lengths, with NaN beyond.")] = False,
    bias: Annotated[str | None, Option(help="The dtype of a bias.")] = None,
    scale: Annotated[float | None, Option(help="Else 1 / sqrt(head size).")] = None,
    family: Family = None,
    tile: Annotated[str | None, Option(help="Queries by keys, as 128x128.")] = None,
    stages: Stages = None,
) -> Problem:
    """softmax(scale * q @ k.T + bias) @ v."""
    spec = AttentionSpec(
        head_dim,
        head_dim_v=head_dim_v,
        dtype=dtype,
        out_dtype=out_dtype,
        causal=causal,
        window=window or (left, right) != (None, None),
        bias=bias,
        batch=batch,
        heads=heads,
        heads_k=heads_k,
        heads_v=heads_v,
        seq_q=seq_q,
        seq_kv=seq_kv,
    )
    config = AttentionConfig(family=family, tile=_sizes(tile, "tile"), stages=stages)
    options = {"scale": scale, "align": align, "left": left, "right": right, "padded": padded}
    return Problem(spec, config, options)


def add_operators(app: typer.Typer, action: Callable[..., None]) -> None:
    """Gives `app` a command for each operator. `action` takes the problem, then its own flags."""
    for read_problem in (gemm, attention):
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
