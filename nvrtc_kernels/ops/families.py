"""Which family of kernels serves a target."""

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.targets import HOPPER, Target


def family_for(given: str | None, target: Target) -> str:
    if given is None:
        return "hopper" if target.is_hopper else "portable"
    if given != "portable" and not target.is_hopper:
        raise UnsupportedError(
            f"The target is {target.name}, but the {given} family's kernels need Hopper "
            f"({HOPPER.name}). Leave the family out, or use 'portable'."
        )
    return given
