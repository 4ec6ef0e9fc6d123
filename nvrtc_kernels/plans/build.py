"""Lists a spec's configs, and builds its kernels. Given a target, neither needs a GPU."""

from typing import Any

from nvrtc_kernels.core.errors import CacheMissError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.spec import Spec, require_spec
from nvrtc_kernels.core.targets import Target, parse_target
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.render import render
from nvrtc_kernels.runtime.device import current_device


def candidates(spec: Spec, target: str | None = None) -> list[Any]:
    """The spec's configs, best first. `target` defaults to the current GPU."""
    require_spec(spec)
    return spec._candidates(resolve_target(target))


def build(spec: Spec, target: str | None = None, config: Any = None) -> list[Kernel]:
    """Every kernel that a call within the spec can need, the likeliest first.

    Each comes from the cache, or is compiled into it. `target` defaults to the current GPU.
    """
    require_spec(spec)
    spec._check_config(config)
    resolved = resolve_target(target)
    return [build_variant(each, spec, resolved) for each in spec._variants(resolved, config)]


def resolve_target(target: str | None) -> Target:
    return current_device().target if target is None else parse_target(target)


def build_variant(variant: Variant, spec: Spec, target: Target) -> Kernel:
    try:
        return get_kernel(render(variant, target.name))
    except CacheMissError as miss:
        raise CacheMissError(
            f"{miss} Build this spec first, with any config that the call passes:\n\n"
            f"{spec._manifest_entry()}"
        ) from None
