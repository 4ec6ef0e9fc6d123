"""All that a call needs at one shape, apart from its addresses and scalars."""

from typing import Any, NamedTuple

from nvrtc_kernels.core.scaled import ResultWrapper, join_results
from nvrtc_kernels.plans.validation import OverlapGuard
from nvrtc_kernels.runtime.arrays.library import Allocator
from nvrtc_kernels.runtime.executable import Executable


class Results(NamedTuple):
    names: list[str]
    given: list[str]  # by the caller
    wrapper: ResultWrapper | None
    is_tuple: bool


class Prepared:
    """Its executable takes the given arrays' addresses, then the new results', then the scalars."""

    __slots__ = ("_guard", "allocators", "context", "executable", "results")

    def __init__(
        self,
        executable: Executable,
        results: Results,
        allocators: list[tuple[str, Allocator]],
        guard: OverlapGuard | None,
    ) -> None:
        self.executable, self.context = executable, executable.packing.context
        self.results, self.allocators, self._guard = results, allocators, guard

    def complete(self, arrays: dict[str, Any], values: list[Any], scalars: dict[str, float]) -> Any:
        """Adds the new results and the scalars to a call, and returns what the function will."""
        if self._guard:
            self._guard.check(values)
        for name, allocate in self.allocators:
            arrays[name], address = allocate()
            values.append(address)
        if scalars:
            values += scalars.values()
        names, _, wrapper, is_tuple = self.results
        if wrapper:
            return join_results(arrays, names, wrapper, is_tuple)
        return (
            tuple([arrays[name] for name in names]) if is_tuple or names[1:] else arrays[names[0]]
        )
