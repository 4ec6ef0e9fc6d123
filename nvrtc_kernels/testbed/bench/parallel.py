"""Builds in many processes, against one."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import islice, product
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.plans.build import build
from nvrtc_kernels.plans.candidates import candidates
from nvrtc_kernels.testbed.bench.results import Row

_KERNELS = 32
_DTYPES = ("bf16", "fp16")


def speed_up() -> Iterator[Row]:
    """The workers' start is counted, and the serial build's is not."""
    gemms = [GemmSpec(dtype=dtype, layout_b=b) for dtype, b in product(_DTYPES, ("row", "col"))]
    attentions = [
        AttentionSpec(size, dtype=dtype, causal=causal)
        for size, dtype, causal in product((128, 64), _DTYPES, (False, True))
    ]
    variants = [spec._variants(HOPPER, None)[:2] for spec in attentions]
    variants += [spec._variants(HOPPER, None)[:4] for spec in gemms]
    units = list(islice((render(v, HOPPER.name) for each in variants for v in each), _KERNELS))

    def build_all(jobs: int | None, count: int = _KERNELS) -> None:
        for _, outcome in get_kernels(units[:count], jobs):
            if isinstance(outcome, Exception):
                raise outcome

    _cold_seconds(lambda: build_all(1, count=1))
    parallel = median(_cold_seconds(lambda: build_all(None)) for _ in range(3))
    serial = _cold_seconds(lambda: build_all(1))
    case = f"{len(units)} kernels on {len(os.sched_getaffinity(0))} cores"
    yield Row(case, parallel, serial, serial / parallel)


def policies() -> Iterator[Row]:
    spec = GemmSpec(32, 64, 128, batch=16)
    configs = candidates(spec, HOPPER.name, family="hopper")

    def seconds(config: object, jobs: int = 1) -> float:
        return _cold_seconds(lambda: build(spec, HOPPER.name, config, jobs=jobs))

    seconds(0)
    serial = seconds(configs)
    times = {"the heuristic's choice": seconds(None), "one, by index": seconds(1)}
    times |= {
        f"all {len(configs)}, {jobs} workers": seconds(configs, jobs) for jobs in range(2, 11)
    }
    return (Row(case, time, serial, serial / time) for case, time in times.items())


def _cold_seconds(work: Callable[[], object]) -> float:
    with TemporaryDirectory() as empty, patch.dict(os.environ, {settings.CACHE: empty}):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
