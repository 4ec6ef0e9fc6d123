"""`compile` and `compile_operator`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.user_source import user_unit
from nvrtc_kernels.runtime.device import current_device

_NO_HEADERS: Mapping[str, str] = MappingProxyType({})


def compile(
    source: str,
    name: str,
    *,
    target: str | None = None,
    options: Sequence[str] = (),
    headers: Mapping[str, str] = _NO_HEADERS,
    values: Mapping[str, Any] | None = None,
) -> Kernel:
    """Builds CUDA C++, which may include CUTLASS, CuTe and the texts in `headers`.

    `name` is a kernel's name, or an expression such as "scale<float>". With `values`, the source is
    a Jinja template. `target` is sm_XX or compute_XX, and defaults to the current GPU.
    """
    target = current_device().target.architecture if target is None else target
    return get_kernel(user_unit(source, name, target, options, headers, values))


def compile_operator(source: str, operator: str, **arguments: Any) -> Kernel:
    """Builds an entry point for the type `operator`, which `source` defines.

    The type has `Params`, and is called with those and shared memory, as CUTLASS's kernels are. The
    kernel's one parameter is the `Params`. The other arguments are those of `compile`.
    """
    entry = '\n#include "nk/cutlass/operator_entry.cuh"\n'
    whole = source + entry if isinstance(source, str) else source
    return compile(whole, f"nk::operator_entry<{operator}>", **arguments)
