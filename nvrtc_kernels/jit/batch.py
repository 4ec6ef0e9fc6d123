"""Builds many kernels at once."""

from collections.abc import Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from functools import partial

from nvrtc_kernels.core.errors import CompileError, Error
from nvrtc_kernels.core.fields import parse_count
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.cache import Compiler, get_kernel
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.render import Unit
from nvrtc_kernels.jit.workers import Workers, worker_count

_EXECUTOR_REQUESTS = 64  # in flight, unless `jobs` says otherwise


def get_kernels(
    units: Sequence[Unit], jobs: int | None = None, executor: Executor | None = None
) -> Generator[tuple[int, Kernel | Error], None, None]:
    """Each unit's index and outcome, as it ends. Each kernel is cached before it is reported."""
    jobs = None if jobs is None else parse_count(jobs, "jobs")
    workers = Workers()
    compile_one: Compiler = workers.compile
    threads = worker_count(jobs, max((unit.build_bytes for unit in units), default=1))
    if executor:
        compile_one, threads = partial(_compile_on, executor), jobs or _EXECUTOR_REQUESTS
    elif jobs == 1:
        yield from ((i, _outcome(unit, compile_unit)) for i, unit in enumerate(units))
        return
    pool = ThreadPoolExecutor(threads)
    try:
        # The slowest first, so that none is left to run alone at the end.
        order = sorted(range(len(units)), key=lambda i: -units[i].build_seconds)
        futures = {pool.submit(_outcome, units[i], compile_one): i for i in order}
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


def _compile_on(executor: Executor, unit: Unit) -> Kernel:
    try:
        return executor.submit(_compile_with, toolchain.versions(), unit).result()
    except Error:
        raise
    except Exception as error:
        raise CompileError(f"The executor failed to compile {unit.name}: {error!r}") from error


def _compile_with(versions: dict[str, str], unit: Unit) -> Kernel:
    """The caller caches the result under its own toolchain's versions."""
    if toolchain.versions() != versions:
        raise CompileError(
            f"A worker has {toolchain.versions()}, but the caller has {versions}. "
            "Install the same packages on both."
        )
    return compile_unit(unit)
