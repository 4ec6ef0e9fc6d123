"""Lists a spec's configs, with notes to choose by. Given a target, this needs no GPU."""

from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.errors import NoDeviceError
from nvrtc_kernels.core.fields import PRECISIONS, parse_choice, parse_count
from nvrtc_kernels.core.spec import Spec, require_spec
from nvrtc_kernels.core.targets import HOPPER, Target, parse_target
from nvrtc_kernels.runtime.device import current_device


@dataclass(frozen=True)
class Notes:
    family: str
    workspace_bytes: int  # for dense operands; a range counts as a typical size within it
    shared_bytes: int
    sums: str  # "accurate" or "fast"


def candidates(
    spec: Spec,
    target: str | None = None,
    *,
    family: str | None = None,
    sums: str | None = None,
    max_workspace_bytes: int | None = None,
    max_shared_bytes: int | None = None,
) -> list[Any]:
    """The spec's configs, best first, whose notes pass the filters.

    `target` defaults to the current GPU.
    """
    require_spec(spec)
    resolved = resolve_target(target)
    noted = [(each, _notes(spec, each, resolved)) for each in spec._candidates(resolved)]
    if family is not None:
        family = spec._config_type(family=family).family
        noted = [(config, note) for config, note in noted if note.family == family]
    if sums is not None:
        sums = parse_choice(sums, "sums", PRECISIONS)
        noted = [(config, note) for config, note in noted if note.sums == sums]
    for name, given in (
        ("workspace_bytes", max_workspace_bytes),
        ("shared_bytes", max_shared_bytes),
    ):
        if given is not None:
            most = parse_count(given, f"max_{name}", least=0)
            noted = [(config, note) for config, note in noted if getattr(note, name) <= most]
    return [config for config, _ in noted]


def notes(spec: Spec, config: Any = None, target: str | None = None) -> Notes:
    """What a config asks of the GPU, and how it accumulates. Nothing is compiled."""
    require_spec(spec)
    spec._check_config(config)
    return _notes(spec, config, resolve_target(target))


def resolve_target(target: str | None) -> Target:
    if target is not None:
        return parse_target(target)
    device = current_device()
    device.require_ampere()
    return device.target


def target_or_default(given: str | None) -> Target:
    """For what also works with no GPU, and then builds for Hopper."""
    try:
        return resolve_target(given)
    except NoDeviceError:
        return HOPPER


def _notes(spec: Spec, config: Any, target: Target) -> Notes:
    main = spec._variants(target, config)[0]
    program = spec._lower(*spec._typical_call(), target, config)
    return Notes(main.family, program.workspace_bytes, main.shared_bytes, main.precision)
