"""The GPU architectures that kernels are built for."""

from dataclasses import dataclass, replace

from nvrtc_kernels.core.errors import SpecError, suggest


@dataclass(frozen=True)
class Target:
    """An architecture, and the size of one card that has it.

    Only `name` reaches a kernel. `sm_count` guides the choice among a spec's kernels.
    """

    name: str
    shared_bytes: int  # the most that one block may use
    sm_count: int

    @property
    def has_clusters(self) -> bool:
        return int(self.name.removeprefix("sm_").rstrip("a")) >= 90


HOPPER = Target("sm_90a", shared_bytes=227 * 1024, sm_count=132)
HOPPER_MOST_SMS = 144

_TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", shared_bytes=163 * 1024, sm_count=108),
        Target("sm_86", shared_bytes=99 * 1024, sm_count=82),
        Target("sm_89", shared_bytes=99 * 1024, sm_count=128),
        HOPPER,
        Target("sm_100", shared_bytes=227 * 1024, sm_count=148),
        Target("sm_120", shared_bytes=99 * 1024, sm_count=170),
    )
}


def every_card(target: Target) -> list[Target]:
    """The architecture with each SM count that a card, or a partition of one, can have."""
    return [replace(target, sm_count=count) for count in range(1, HOPPER_MOST_SMS + 1)]


def target_name(major: int, minor: int) -> str:
    """The target for a compute capability. Hopper's own instructions need the `a` suffix."""
    return HOPPER.name if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def parse_target(given: object) -> Target:
    """Reads a name such as "sm_90a"."""
    name = str(given).strip().lower()
    target = HOPPER if name == "sm_90" else _TARGETS.get(name)
    if target is None:
        raise SpecError(f"target is {given!r}, which is not known. {suggest(name, _TARGETS)}")
    return target
