"""GEMM against cuBLAS."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from math import prod
from typing import Any

import numpy as np
import torch

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm.api import gemm
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

_USUAL_LAYOUTS = "row col row"  # of a, b and the result, in x @ w.T

_HIDDEN_SIZES = (768, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192)
_WIDENINGS = (0.25, 1, 1.5, 2.6875, 3, 3.5, 4, 7)  # of projections and feed-forward layers
_SWEPT_SHAPES = 60
LARGE_SHAPES = (
    *((side, side, side) for side in (2048, 4096, 8192)),
    (4096, 6144, 4096),
    (4096, 4096, 14336),
    (4096, 28672, 4096),
)
SMALL_SHAPES = (
    (1024, 1024, 1024),
    (1, 6144, 4096),
    (16, 4096, 14336),
    (16, 28672, 4096),
    (128, 6144, 4096),
    (128, 4096, 14336),
    (512, 6144, 4096),
    (256, 256, 65536),
)
HARD_SHAPES = (
    (32, 4096, 4096),
    (241, 1280, 5120),
    (334, 1280, 5120),
    (410, 1280, 5120),
    (67, 4608, 3072),
    (184, 1792, 7168),
    (313, 2560, 10240),
    (318, 6144, 4096),
    (391, 12544, 3584),
    (271, 4096, 28672),
    (769, 3584, 25088),
)


def large() -> Iterator[Row]:
    yield from starmap(race_gemm, LARGE_SHAPES)
    for layouts in ("row row row", "col col row", "col row row"):
        yield race_gemm(4096, 4096, 4096, layouts=layouts)
    yield race_gemm(2048, 2048, 2048, batch=(2,), dtype="fp16", layouts="row col col")


def small() -> Iterator[Row]:
    yield from starmap(race_gemm, SMALL_SHAPES)
    yield race_gemm(32, 64, 128, batch=(16,))


def gradients() -> Iterator[Row]:
    """A linear layer's, of its weight (dy.T @ x) and of its input (dy @ w)."""
    for shape in ((768, 768, 16384), (2048, 1024, 8192)):
        yield race_gemm(*shape, layouts="col row row")
    for shape in ((256, 4096, 4096), (384, 3072, 3072), (8192, 1024, 4096)):
        yield race_gemm(*shape, layouts="row row row")


def batched() -> Iterator[Row]:
    for batch, m, n, k in ((2048, 32, 32, 32), (128, 384, 384, 64), (384, 197, 64, 197)):
        yield race_gemm(m, n, k, batch=(batch,), layouts="row row row")
    yield race_gemm(16, 16, 2**20, layouts="row row row")


def odd() -> Iterator[Row]:
    yield race_gemm(4096, 50257, 768)
    yield race_gemm(4097, 4095, 4099)


def sweep() -> Iterator[Row]:
    return starmap(race_gemm, swept_shapes())


def swept_shapes() -> Iterator[tuple[int, int, int]]:
    """Layers like those of transformers, under 1 to 8,192 rows."""
    rng = np.random.default_rng(0)
    for _ in range(_SWEPT_SHAPES):
        hidden = int(rng.choice(_HIDDEN_SIZES))
        n, k = rng.permutation([hidden, int(hidden * rng.choice(_WIDENINGS)) // 64 * 64]).tolist()
        yield round(2 ** rng.uniform(0, 13)), n, k


def hardest() -> Iterator[Row]:
    """Such layers that a search has found hard, with the worst among them."""
    return starmap(race_gemm, HARD_SHAPES)


def shared() -> Iterator[Row]:
    """A batch on one weight. cuBLAS is given it as one matrix, which is its fastest form."""
    for batch, m in ((64, 1), (16, 32)):

        def make_entrants(shape: Shape = (batch, m, 4096)) -> Entrants:
            x, w, ours, theirs = (
                normal(*shape),
                normal(4096, 4096).T,
                normal(*shape),
                normal(*shape),
            )
            rows, result = x.flatten(0, 1), theirs.flatten(0, 1)
            return Entrants(
                lambda: gemm(x, w, out=ours),
                lambda: torch.mm(rows, w, out=result).view(shape),
                (x, w),
            )

        yield race(f"({batch}, {m}, 4096) @ 4096x4096 bf16", 2 * batch * m * 4096**2, make_entrants)


def other_dtypes() -> Iterator[Row]:
    matmul = torch.backends.cuda.matmul
    for name, row_error in (("tf32", 2**-10), ("int8", 0), ("fp32", 2**-16), ("fp64", 2**-44)):
        was, matmul.allow_tf32 = matmul.allow_tf32, name == "tf32"
        try:
            yield _race_dtype(4096, name, row_error)
        finally:
            matmul.allow_tf32 = was


def _race_dtype(side: int, name: str, row_error: float) -> Row:
    def make_entrants() -> Entrants:
        x, w, ours, theirs = normal(4, side, side, dtype=torch.float64 if name == "fp64" else None)
        multiply, precision = torch.mm, "tf32" if name == "tf32" else "accurate"
        if name == "int8":
            x, w = ((32 * each).clip(-127, 127).char() for each in (x, w))
            multiply, ours, theirs = torch._int_mm, ours.int(), theirs.int()
        return Entrants(
            lambda: gemm(x, w.mT, precision=precision, out=ours),
            lambda: multiply(x, w.mT, out=theirs),
            (x, w),
            row_error=row_error,
        )

    return race(f"{side}x{side}x{side} {name}", 2 * side**3, make_entrants)


def collective() -> Iterator[Row]:
    for schedule in ("cooperative", "pingpong"):
        row = race_gemm(8192, 8192, 8192, config=GemmConfig(schedule=schedule))
        yield replace(row, case=f"{row.case}, {schedule}")


def race_gemm(
    m: int,
    n: int,
    k: int,
    *,
    batch: Shape = (),
    dtype: str = "bf16",
    layouts: str = _USUAL_LAYOUTS,
    config: GemmConfig | None = None,
) -> Row:
    def matrix(rows: int, columns: int, layout: str) -> Any:
        shape = (rows, columns) if layout == "row" else (columns, rows)
        kind = getattr(torch, parse_dtype(dtype).long_name)
        stored = normal(*batch, *shape, dtype=kind)
        return stored if layout == "row" else stored.mT

    def make_entrants() -> Entrants:
        layout_a, layout_b, layout_d = layouts.split()
        a, b = matrix(m, k, layout_a), matrix(k, n, layout_b)
        ours, theirs = matrix(m, n, layout_d), matrix(m, n, layout_d)
        multiply = torch.bmm if batch else torch.mm
        return Entrants(
            lambda: gemm(a, b, out=ours, config=config), lambda: multiply(a, b, out=theirs), (a, b)
        )

    case = "".join(f"{size} x " for size in batch) + f"{m}x{n}x{k} {dtype}"
    if layouts != _USUAL_LAYOUTS:
        case += f", {layouts}"
    return race(case, 2 * prod(batch) * m * n * k, make_entrants)
