"""Each operator's flags, which every command that takes a problem shares."""

import re
from typing import Annotated, Any

import typer
from typer import Option

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.families import SoleConfig
from nvrtc_kernels.ops.gemm.config import SCHEDULES, GemmConfig
from nvrtc_kernels.ops.gemm.grouped import GroupedGemmSpec
from nvrtc_kernels.ops.gemm.schemes import SCHEMES
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.ops.merge.spec import MergeAttentionSpec
from nvrtc_kernels.ops.quantize.samples import UNBLOCKED
from nvrtc_kernels.ops.quantize.spec import DequantizeSpec, QuantizeSpec
from nvrtc_kernels.testbed.suite import WHOLE_COLLECTIVE_FAMILY, Problem

Extent = Annotated[Any, Option(parser=str, metavar="EXTENT", help="As 512, 1..4096 or any.")]
Layout = Annotated[str, Option(help="row or col.")]
OutDType = Annotated[
    str | None, Option(help="Of the result; else --dtype, bf16 (FP8) or int32 (int8).")
]
Precision = Annotated[str, Option(help="accurate; fast for FP8; tf32 for fp32.")]
DType = Annotated[str | None, Option(help="fp64, fp32, fp16, e4m3, e5m2, int8, or else bf16.")]
DTypeB = Annotated[str | None, Option(help="Else --dtype.")]
ScaleA = Annotated[str | None, Option(help=f"One per: {', '.join(SCHEMES['a'])}.")]
ScaleB = Annotated[str | None, Option(help=f"One per: {', '.join(SCHEMES['b'])}.")]
ScaleD = Annotated[str | None, Option(help=f"One per: {', '.join(SCHEMES['d'])}.")]
Epilogue = Annotated[str | None, Option(help="As 'gelu(acc + bias)'.")]
Inputs = Annotated[
    list[str] | None, Option("--input", help="Of an expression, as 'bias=bf16[n]' or s=float.")
]
Integers = Annotated[bool, Option("--integers", help="Only small integers.")]
GemmTile = Annotated[str | None, Option(help="As 128x256x64.")]
Cluster = Annotated[str | None, Option(help="As 2x1.")]
Dequantize = Annotated[str | None, Option(help="MXFP8: ahead or on_load.")]
Width = Annotated[int | None, Option(min=0, help="The window's width on this side.")]
Family = Annotated[str | None, Option(help="The kernel family.")]
Stages = Annotated[str | None, Option(help="Slots in the shared-memory ring, or auto.")]


def gemm(
    context: typer.Context,
    m: Extent = "any",
    n: Extent = "any",
    k: Extent = "any",
    batch: Annotated[Any, Option("--batch", "--l", parser=str, metavar="EXTENT")] = "1",
    dtype: DType = None,
    dtype_b: DTypeB = None,
    out_dtype: OutDType = None,
    layout_a: Layout = "row",
    layout_b: Layout = "col",
    layout_c: Annotated[str | None, Option(help="row or col; else --layout-d.")] = None,
    layout_d: Annotated[str | None, Option(help="col, or else row.")] = None,
    scale_a: ScaleA = None,
    scale_b: ScaleB = None,
    scale_d: ScaleD = None,
    precision: Precision = "accurate",
    epilogue: Epilogue = None,
    inputs: Inputs = None,
    batch_invariant: Annotated[bool, Option("--batch-invariant", help="Never split K.")] = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    integers: Integers = False,
    family: Family = None,
    tile: GemmTile = None,
    stages: Stages = None,
    cluster: Cluster = None,
    split_k: Annotated[str | None, Option(help="Parts of the last wave's tiles, or auto.")] = None,
    schedule: Annotated[str | None, Option(help=f"Collective: {', '.join(SCHEDULES)}.")] = None,
    epilogue_schedule: Annotated[str | None, Option(help="Collective: auto, no_smem, tma.")] = None,
    dequantize: Dequantize = None,
    turned: Annotated[bool | None, Option(help="Swap the tile's M and N.")] = None,
) -> Problem:
    """epilogue(alpha * a @ b + beta * c).

    Given --family collective and no other config flag, `check` runs five schedules, by default in
    fp16 with a column-major result.
    """
    config = GemmConfig(
        family=family,
        tile=_sizes(tile, "tile"),
        stages=_count(stages, "stages"),
        cluster=_sizes(cluster, "cluster"),
        split_k=_count(split_k, "split-k"),
        schedule=schedule,
        epilogue_schedule=epilogue_schedule,
        dequantize=dequantize,
        turned=turned,
    )
    tour = (
        config == WHOLE_COLLECTIVE_FAMILY and context.parent and context.parent.info_name == "check"
    )
    usual = ("fp16", "col") if tour else ("bf16", "row")
    spec = GemmSpec(
        m,
        n,
        k,
        batch=batch,
        dtype=dtype or usual[0],
        dtype_b=dtype_b,
        out_dtype=out_dtype,
        layout_a=layout_a,
        layout_b=layout_b,
        layout_d=layout_d or usual[1],
        scale_a=scale_a,
        scale_b=scale_b,
        scale_d=scale_d,
        precision=precision,
        epilogue=epilogue,
        inputs=_declarations(inputs),
        batch_invariant=batch_invariant,
    )
    options = {"alpha": alpha, "beta": beta, "layout_c": layout_c, "integers": integers}
    return Problem(spec, config, options)


def grouped_gemm(
    m: Extent = "any",
    n: Extent = "any",
    k: Extent = "any",
    groups: Extent = "any",
    dtype: DType = "bf16",
    dtype_b: DTypeB = None,
    out_dtype: OutDType = None,
    layout_a: Layout = "row",
    layout_b: Layout = "col",
    scale_a: ScaleA = None,
    scale_b: ScaleB = None,
    scale_d: ScaleD = None,
    precision: Precision = "accurate",
    epilogue: Epilogue = None,
    inputs: Inputs = None,
    alpha: float = 1.0,
    integers: Integers = False,
    family: Family = None,
    tile: GemmTile = None,
    stages: Stages = None,
    cluster: Cluster = None,
    dequantize: Dequantize = None,
) -> Problem:
    """Runs of a's rows, of random lengths, each times its own matrix of b."""
    spec = GroupedGemmSpec(
        m,
        n,
        k,
        groups=groups,
        dtype=dtype,
        dtype_b=dtype_b,
        out_dtype=out_dtype,
        layout_a=layout_a,
        layout_b=layout_b,
        scale_a=scale_a,
        scale_b=scale_b,
        scale_d=scale_d,
        precision=precision,
        epilogue=epilogue,
        inputs=_declarations(inputs),
    )
    config = GemmConfig(
        family=family,
        tile=_sizes(tile, "tile"),
        stages=_count(stages, "stages"),
        cluster=_sizes(cluster, "cluster"),
        dequantize=dequantize,
    )
    return Problem(spec, config, {"alpha": alpha, "integers": integers})


def attention(
    head_dim: int = 128,
    head_dim_v: Annotated[int | None, Option(help="Else --head-dim.")] = None,
    dtype: Annotated[str, Option(help="fp16, bf16, e4m3 or e5m2.")] = "bf16",
    dtype_kv: Annotated[str | None, Option(help="Else --dtype.")] = None,
    out_dtype: OutDType = None,
    mx: Annotated[bool, Option("--mx", help="The FP8 operands are MXFP8.")] = False,
    precision: Precision = "accurate",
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
    softcap: Annotated[bool, Option("--softcap", help="Cap the scores at random.")] = False,
    alibi_slopes: Annotated[str | None, Option(help="The dtype of ALiBi's slopes.")] = None,
    sinks: Annotated[str | None, Option(help="The dtype of the sinks.")] = None,
    score: Annotated[str | None, Option(help="As 's + table[h, abs(i - j)]'.")] = None,
    mask: Annotated[str | None, Option(help="As 'i // 512 == j // 512'.")] = None,
    mask_tensor: Annotated[bool, Option("--mask-tensor", help="A random boolean mask.")] = False,
    inputs: Inputs = None,
    page_size: Annotated[int | None, Option(help="Of a paged K and V.")] = None,
    packed: Annotated[bool, Option("--packed", help="Then lengths count all tokens.")] = False,
    scale: Annotated[float | None, Option(help="Else 1 / sqrt(head size).")] = None,
    family: Family = None,
    tile: Annotated[str | None, Option(help="Queries by keys, as 128x128.")] = None,
    stages: Stages = None,
    split_kv: Annotated[str | None, Option(help="The most parts of the keys, or auto.")] = None,
) -> Problem:
    """softmax(scale * q @ k.T + bias) @ v."""
    spec = AttentionSpec(
        head_dim,
        head_dim_v=head_dim_v,
        dtype=dtype,
        dtype_kv=dtype_kv,
        out_dtype=out_dtype,
        mx=mx,
        precision=precision,
        causal=causal,
        window=window or (left, right) != (None, None),
        bias=bias,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        score=score,
        mask=mask,
        mask_tensor=mask_tensor,
        page_size=page_size,
        packed=packed,
        inputs=_declarations(inputs),
        batch=batch,
        heads=heads,
        heads_k=heads_k,
        heads_v=heads_v,
        seq_q=seq_q,
        seq_kv=seq_kv,
    )
    config = AttentionConfig(
        family=family,
        tile=_sizes(tile, "tile"),
        stages=_count(stages, "stages"),
        split_kv=_count(split_kv, "split-kv"),
    )
    options = {"scale": scale, "align": align, "left": left, "right": right, "padded": padded}
    return Problem(spec, config, options)


def merge_attention(
    dtype: Annotated[str, Option(help="fp16, bf16 or fp32.")] = "bf16",
    rows: Extent = "any",
    head_dim: Extent = "any",
) -> Problem:
    """Two results of attention, joined by their stats."""
    spec = MergeAttentionSpec(dtype=dtype, rows=rows, head_dim=head_dim)
    return Problem(spec, SoleConfig(), {})


def quantize(
    dtype: Annotated[str, Option(help="Of x: fp16, bf16 or fp32.")] = "bf16",
    out_dtype: Annotated[str, Option(help="e4m3 or e5m2.")] = "e4m3",
    block: Annotated[str | None, Option(help="That shares a scale, as 1x32.")] = None,
    per: Annotated[str | None, Option(help=f"Without a block: {', '.join(UNBLOCKED)}.")] = None,
    scale_dtype: Annotated[str | None, Option(help="fp32 or e8m0.")] = None,
    layout: Annotated[str, Option(help="Of the scales: plain or 128x4.")] = "plain",
    batch: Extent = "any",
    rows: Extent = "any",
    columns: Extent = "any",
) -> Problem:
    """FP8 data and scales, from wider values."""
    scales: dict[str, Any] = {"block": block, "per": per, "scale_dtype": scale_dtype}
    extents = {"batch": batch, "rows": rows, "columns": columns}
    spec = QuantizeSpec(dtype=dtype, out_dtype=out_dtype, layout=layout, **scales, **extents)
    return Problem(spec, SoleConfig(), {})


def dequantize(
    dtype: Annotated[str, Option(help="Of the data: e4m3 or e5m2.")] = "e4m3",
    out_dtype: Annotated[str, Option(help="fp16, bf16 or fp32.")] = "bf16",
    batch: Extent = "any",
    rows: Extent = "any",
    columns: Extent = "any",
) -> Problem:
    """FP8 data times its scales."""
    spec = DequantizeSpec(dtype=dtype, out_dtype=out_dtype, batch=batch, rows=rows, columns=columns)
    return Problem(spec, SoleConfig(), {})


def _sizes(text: str | None, flag: str) -> tuple[int, ...] | None:
    if text is None or text.lower() == "auto":
        return None
    if not re.fullmatch(r"[0-9]{1,9}( *[xX,] *[0-9]{1,9})+", text.strip()):
        raise SpecError(f"--{flag} is {text!r}. Give whole numbers joined by x, such as 2x1.")
    return tuple(map(int, re.findall(r"[0-9]+", text)))


def _count(text: str | None, flag: str) -> int | None:
    if text is None or text.lower() == "auto":
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise SpecError(f"--{flag} is {text!r}. Give a whole number, or auto.")
    return int(text)


def _declarations(flags: list[str] | None) -> dict[str, str]:
    declared: dict[str, str] = {}
    for flag in flags or ():
        name, equals, kind = (part.strip() for part in flag.partition("="))
        if not equals or name in declared:
            raise SpecError(f"--input is {flag!r}. Give each name once, as 'bias=bf16[n]'.")
        declared[name] = kind
    return declared
