"""The GPU architectures that kernels are built for."""

from dataclasses import dataclass, replace
from math import log

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import SpecError, suggest

LEAST_CAPABILITY = 80
TOO_OLD_REMEDY = "The kernels need Ampere (sm_80) or later, such as an A100 or an RTX 3090."


@dataclass(frozen=True)
class Target:
    """An architecture, and the size of one card that has it.

    The card's figures never reach a kernel. They guide the choice among a spec's kernels.
    """

    name: str
    shared_bytes: int  # the most that one block may use
    sm_count: int
    memory_rate: float = 1e6  # in bytes a microsecond
    l2_bytes: int = 2**25
    is_partition: bool = False  # of a card. Its SMs may then lie in no groups larger than pairs.

    def __str__(self) -> str:
        return f"Hopper ({self.name})" if self.is_hopper else self.name

    @property
    def capability(self) -> int:
        return int(self.name.partition("_")[2].rstrip("a"))

    @property
    def architecture(self) -> str:
        """As NVRTC is told it. A GPU that stands in for this one needs PTX."""
        if self.name != settings.stand_in():
            return self.name
        return "compute_89" if self.has_fp8_mma else "compute_80"

    @property
    def is_hopper(self) -> bool:
        return self.name == HOPPER.name

    @property
    def has_fp8_mma(self) -> bool:
        """For a warp. On sm_90 and sm_100, ptxas builds that instruction from 16-bit ones."""
        return self.capability in (89, 120)

    @property
    def has_clusters(self) -> bool:
        """And with them, launches that start early."""
        return self.capability >= 90


HOPPER = Target("sm_90a", 227 * 1024, sm_count=132, memory_rate=3.35e6, l2_bytes=50 * 2**20)
_ANY_GPU = Target("compute_80", shared_bytes=99 * 1024, sm_count=128)
_HOPPER_MOST_SMS, _MOST_SMS = 144, 256
_BANDWIDTH_SHARES = [2 ** (step / 2) for step in range(-6, 3)]  # of the usual card's

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * 1024, sm_count=108, memory_rate=2e6, l2_bytes=40 * 2**20),
        Target("sm_86", 99 * 1024, sm_count=82, memory_rate=9.4e5, l2_bytes=6 * 2**20),
        Target("sm_87", 163 * 1024, sm_count=16, memory_rate=2e5, l2_bytes=4 * 2**20),
        Target("sm_89", 99 * 1024, sm_count=128, memory_rate=1e6, l2_bytes=72 * 2**20),
        HOPPER,
        Target("sm_100", 227 * 1024, sm_count=148, memory_rate=8e6, l2_bytes=126 * 2**20),
        Target("sm_120", 99 * 1024, sm_count=170, memory_rate=1.8e6, l2_bytes=96 * 2**20),
        _ANY_GPU,
    )
}

# Compute capabilities that run a target's kernels. Any later one has the driver compile PTX.
_BY_CAPABILITY = {x.capability: x for x in TARGETS.values() if x is not _ANY_GPU}
_BY_CAPABILITY |= {103: TARGETS["sm_100"], 121: TARGETS["sm_120"]}
# Jetson Thor is sm_101 to CUDA 12 and sm_110 to CUDA 13, so no one cubin is built by every NVRTC.
_BY_CAPABILITY |= dict.fromkeys((88, 101, 110), _ANY_GPU)


def every_card(target: Target) -> list[Target]:
    """The architecture with each SM count that a card, or a partition of one, can have."""
    most = _HOPPER_MOST_SMS if target.is_hopper else _MOST_SMS
    return [replace(target, sm_count=count) for count in range(1, most + 1)]


def every_memory_rate(target: Target) -> list[float]:
    """A card counts as having the nearest of these, so that a build can try them all."""
    return [share * TARGETS[target.name].memory_rate for share in _BANDWIDTH_SHARES]


def with_memory(target: Target, rate: float, l2_bytes: int) -> Target:
    nearest = min(every_memory_rate(target), key=lambda each: abs(log(each / rate)))
    return replace(target, memory_rate=nearest, l2_bytes=l2_bytes)


def target_of_gpu(capability: int, shared_bytes: int, sm_count: int) -> Target:
    """One that is too old for our kernels can still run the user's."""
    if capability < LEAST_CAPABILITY:
        return Target(f"sm_{capability}", shared_bytes, sm_count)
    stand_in = settings.stand_in()
    known = parse_target(stand_in) if stand_in else _BY_CAPABILITY.get(capability, _ANY_GPU)
    return replace(known, sm_count=sm_count)


def parse_target(given: object) -> Target:
    """Reads a name such as "sm_90a"."""
    name = str(given).strip().lower()
    number = name.removeprefix("sm_")
    capability = int(number) if number != name and number.isdecimal() and len(number) < 4 else None
    if capability and capability < LEAST_CAPABILITY:
        raise SpecError(f"target is {given!r}, which is too old. {TOO_OLD_REMEDY}")
    target = TARGETS.get(name) or _BY_CAPABILITY.get(capability or 0)
    if target is None:
        raise SpecError(f"target is {given!r}, which is not known. {suggest(name, TARGETS)}")
    return target
