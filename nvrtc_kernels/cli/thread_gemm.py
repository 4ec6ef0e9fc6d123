"""`check thread-gemm`."""

from dataclasses import asdict
from itertools import product
from typing import Annotated

import typer

from nvrtc_kernels.cli.gpu import CompileOnly, require_gpu_to_check
from nvrtc_kernels.cli.output import JsonFlag, finish, print_json, say
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.ops.gemm.problem import LAYOUTS
from nvrtc_kernels.runtime.device import current_device
from nvrtc_kernels.testbed.thread_gemm import DTYPES, SHAPES, ThreadGemm, build_all, run

Layout = Annotated[str | None, typer.Option(help="row or col; else both.")]


def thread_gemm(
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    dtype: Annotated[str | None, typer.Option(help="fp32 or fp64; else both.")] = None,
    layout_a: Layout = None,
    layout_b: Layout = None,
    layout_c: Layout = None,
    compile_only: CompileOnly = False,
    as_json: JsonFlag = False,
) -> None:
    """CUTLASS's thread-level GEMM, on one thread. With no shape, four small ones."""
    shape = tuple(side for side in (m, n, k) if side is not None)
    if len(shape) not in (0, 3):
        raise SpecError("Only part of a shape is given. Give all of --m, --n and --k, or none.")
    layouts = [[given] if given else LAYOUTS for given in (layout_a, layout_b, layout_c)]
    dtypes = [dtype] if dtype else [each.name for each in DTYPES]
    choices = product([shape] if shape else SHAPES, dtypes, product(*layouts))
    problems = [ThreadGemm(*choice) for choice in choices]
    if not compile_only:
        require_gpu_to_check(current_device)
    kernels = list(build_all(problems))
    cases = [] if compile_only else list(map(run, problems, kernels))
    passed = all(case.passed for case in cases)
    if as_json:
        details = [{"passed": case.passed, **asdict(case)} for case in cases]
        names = [kernel.name for kernel in kernels]
        print_json({"passed": passed, "launched": bool(cases), "kernels": names, "cases": details})
    else:
        say("\n".join(map(str, cases)) or f"All {len(kernels)} compiled. Nothing was launched.")
    finish(passed)
