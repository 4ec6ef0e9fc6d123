"""GEMM against cuBLAS."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.function import gemm
from nvrtc_kernels.testbed.bench.race import Entrants, race
from nvrtc_kernels.testbed.bench.results import Row

_USUAL_LAYOUTS = "row col row"  # of a, b and the result, in x @ w.T


def large() -> Iterator[Row]:
    for side in (2048, 4096, 8192):
        yield race_gemm(side, side, side)
    for n, k in ((6144, 4096), (4096, 14336), (28672, 4096)):
        yield race_gemm(4096, n, k)
    for layouts in ("row row row", "col col row", "col row row"):
        yield race_gemm(4096, 4096, 4096, layouts=layouts)
    yield race_gemm(2048, 2048, 2048, batch=(2,), dtype="fp16", layouts="row col col")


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
        kind = getattr(torch, parse_dtype(dtype).numpy.name)
        stored = torch.randn(*batch, *shape, dtype=kind, device="cuda")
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
