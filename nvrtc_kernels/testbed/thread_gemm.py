"""The thread-level testbed: cutlass::gemm::thread::Mma on one thread, from compute_75 PTX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP32, FP64, parse_dtype
from nvrtc_kernels.core.errors import Error, SpecError
from nvrtc_kernels.core.fields import parse_choice, parse_counts, parse_supported_dtype, settle
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.core.spec import Reference
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.render import HEADERS
from nvrtc_kernels.jit.user_source import user_unit
from nvrtc_kernels.ops.custom.binding import bind
from nvrtc_kernels.ops.gemm.problem import LAYOUTS
from nvrtc_kernels.testbed.check import Case
from nvrtc_kernels.testbed.compare import compare

SHAPES = ((3, 4, 2), (4, 4, 2), (4, 5, 3), (8, 8, 1))
DTYPES = (FP32, FP64)

_TARGET = "compute_75"
_LONGEST_SIDE = 16  # one thread holds it all, and every sum stays exact in fp32
_LAYOUT_TYPES = {"row": "cutlass::layout::RowMajor", "col": "cutlass::layout::ColumnMajor"}


@dataclass(frozen=True)
class ThreadGemm:
    shape: tuple[int, ...]
    dtype: str
    layouts: tuple[str, ...]  # of a, b, and both c and d

    def __post_init__(self) -> None:
        settle(
            self,
            shape=parse_counts(self.shape, "The shape", (3,)),
            dtype=parse_supported_dtype(self.dtype, "dtype", DTYPES).name,
            layouts=tuple(parse_choice(each, "A layout", LAYOUTS) for each in self.layouts),
        )
        if max(self.shape) > _LONGEST_SIDE:
            raise SpecError(
                f"The shape is {self.shape}. Keep each side to {_LONGEST_SIDE} or less."
            )

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype}, {' '.join(self.layouts)}"

    @property
    def expression(self) -> str:
        shape = "cutlass::gemm::GemmShape<{}, {}, {}>".format(*self.shape)
        element = parse_dtype(self.dtype).cpp
        operands = ", ".join(f"{element}, {_LAYOUT_TYPES[layout]}" for layout in self.layouts)
        return f"nk::thread_gemm<cutlass::gemm::thread::Mma<{shape}, {operands}>>"


def build_all(problems: Sequence[ThreadGemm]) -> Iterator[Kernel]:
    source = (HEADERS / "nk/cutlass/thread_gemm.cuh").read_text(encoding="utf-8")
    source = source.replace("#pragma once\n", "")
    units = [user_unit(source, each.expression, _TARGET, (), {}, None) for each in problems]
    for _, outcome in sorted(get_kernels(units), key=lambda pair: pair[0]):
        if isinstance(outcome, Error):
            raise outcome
        yield outcome


def run(problem: ThreadGemm, kernel: Kernel) -> Case:
    m, n, k = problem.shape
    layout_a, layout_b, layout_c = problem.layouts

    def sequence(rows: int, columns: int, layout: str, first: int) -> NDArray[Any]:
        values = np.arange(first, first + rows * columns, dtype=parse_dtype(problem.dtype).numpy)
        return values.reshape(rows, columns) if layout == "row" else values.reshape(columns, rows).T

    a, b, c = sequence(m, k, layout_a, 1), sequence(k, n, layout_b, -2), sequence(m, n, layout_c, 3)
    d = np.full_like(c, np.nan)
    bind(kernel, d, a, b, c, grid=1, block=1)()
    expected = a.astype(np.float64) @ b + c
    return Case(str(problem), (compare("d", d, Reference(np.arange(m), expected, 0 * expected)),))
