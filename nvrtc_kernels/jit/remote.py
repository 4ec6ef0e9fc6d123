"""Compiles on an executor of the caller's, whose workers may be other machines."""

import threading
from concurrent.futures import Executor, Future

from nvrtc_kernels.core.errors import CompileError, Error
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.render import Unit


class Remote:
    """A unit travels with all our headers, and its kernel comes back, so no disk is shared."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._pending: set[Future[Kernel]] = set()
        self._lock = threading.Lock()
        self._closed = False

    def compile(self, unit: Unit) -> Kernel:
        try:
            with self._lock:
                if self._closed:
                    raise CompileError("The build was stopped.")
                future = self._executor.submit(_compile_with, installed(), unit)
                self._pending.add(future)
            future.add_done_callback(self._pending.discard)
            return future.result()
        except Error:
            raise
        except Exception as error:
            raise CompileError(f"The executor failed to compile {unit.name}: {error!r}") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for future in list(self._pending):
            future.cancel()


def installed() -> dict[str, str]:
    return {"nvrtc-kernels": toolchain.RELEASE, **toolchain.versions()}


def describe_mismatch(workers: dict[str, str], callers: dict[str, str]) -> str:
    differences = (
        f"{name} {workers.get(name)}, but the caller has {version}"
        for name, version in callers.items()
        if workers.get(name) != version
    )
    return f"has {'; '.join(differences)}. Install the same packages on both."


def _compile_with(callers: dict[str, str], unit: Unit) -> Kernel:
    """The caller caches the result under its own toolchain's versions."""
    if installed() != callers:
        raise CompileError(f"A worker {describe_mismatch(installed(), callers)}")
    return compile_unit(unit)
