"""The GPUs that tests lower for, and the one that they run on."""

from hypothesis import strategies as st

from nvrtc_kernels.core.targets import HOPPER, TARGETS, every_card
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.render import render

PORTABLE_TARGETS = [target for target in TARGETS.values() if not target.is_hopper]

hopper_cards = st.sampled_from(every_card(HOPPER))
cards = hopper_cards | st.sampled_from(PORTABLE_TARGETS).flatmap(
    lambda target: st.sampled_from(every_card(target))
)


def usual_card(card):
    """The one that a build is for, when it is given only the architecture."""
    return TARGETS[card.name]


def likeliest(spec, target, config=None):
    """Builds just the spec's main kernel."""
    return get_kernel(render(spec._variants(target, config)[0], target.name))
