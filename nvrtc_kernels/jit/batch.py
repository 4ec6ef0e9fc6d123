"""Builds many kernels at once."""

from collections.abc import Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed

from nvrtc_kernels.core.errors import Error
from nvrtc_kernels.core.fields import parse_count
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit.cache import Compiler, get_kernel
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.remote import Remote
from nvrtc_kernels.jit.render import Unit
from nvrtc_kernels.jit.workers import Workers, worker_count

EXECUTOR_REQUESTS = 64  # in flight, unless `jobs` says otherwise


def get_kernels(
    units: Sequence[Unit], jobs: int | None = None, executor: Executor | None = None
) -> Generator[tuple[int, Kernel | Error], None, None]:
    """Each unit's index and outcome, as it ends. Each kernel is cached before it is reported."""
    jobs = None if jobs is None else parse_count(jobs, "jobs")
    workers = Remote(executor) if executor else Workers()
    threads = worker_count(jobs, max((unit.build_bytes for unit in units), default=1))
    if executor:
        threads = jobs or EXECUTOR_REQUESTS
    elif jobs == 1:
        yield from ((i, _outcome(unit, compile_unit)) for i, unit in enumerate(units))
        return
    pool = ThreadPoolExecutor(threads)
    try:
        # The slowest first, so that none is left to run alone at the end.
        order = sorted(range(len(units)), key=lambda i: -units[i].build_seconds)
        futures = {pool.submit(_outcome, units[i], workers.compile): i for i in order}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        workers.close()
        pool.shutdown()


def _outcome(unit: Unit, compile_one: Compiler) -> Kernel | Error:
    try:
        return get_kernel(unit, compile_one)
    except Error as error:
        return error
