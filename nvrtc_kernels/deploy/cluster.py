"""A Dask cluster as an executor of builds."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from nvrtc_kernels.core.errors import Error, SpecError, UnsupportedError
from nvrtc_kernels.jit.remote import describe_mismatch, installed

WAIT_SECONDS = 30  # for the scheduler, and then for its first worker


@contextmanager
def dask_executor(address: str) -> Iterator[tuple[Executor, int]]:
    """And how many compiles the cluster can run at once."""
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError:
        raise UnsupportedError("Dask is missing. Install nvrtc-kernels' dask extra.") from None
    try:
        get_address_host_port(address)  # or the client would retry a bad one until its time is up
        client = Client(address, timeout=WAIT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise SpecError(f"The scheduler is {address!r}: {error}. Give tcp://HOST:PORT.") from None
    except OSError as error:
        raise Error(f"No Dask scheduler answers at {address!r}: {error}.") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=WAIT_SECONDS)
            found = client.run(installed, on_error="return")
        except TimeoutError:
            raise Error(f"The cluster at {address!r} has no workers. Start some.") from None
        for worker, versions in found.items():
            if isinstance(versions, Exception):
                raise SpecError(f"{worker} cannot compile: {versions!r}. Install nvrtc-kernels.")
            if versions != installed():
                raise SpecError(f"The worker {worker} {describe_mismatch(versions, installed())}")
        executor = client.get_executor(pure=False)
        try:
            yield executor, sum(client.nthreads().values())
        finally:
            executor.shutdown(wait=False)
