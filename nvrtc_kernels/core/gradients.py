"""What the backward operators share: `wrt`, which names the gradients that a call returns."""

from collections.abc import Sequence
from typing import Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.errors import SpecError, shown
from nvrtc_kernels.core.options import Arrays, Constant, Scalars


class Wrt(Constant):
    """A spec holds it as names joined by commas."""

    def __init__(self, usual: str) -> None:
        self.default = usual
        super().__init__(self.own_field())

    def own_field(self) -> Any:
        return declare.value("str", "What to differentiate by.", self.default, self.parse)

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> str:
        return self.parse(value, name)

    def parse(self, given: Any, field: str = "wrt") -> str:
        names = given.split(",") if isinstance(given, str) else given
        if not isinstance(names, tuple | list) or not all(isinstance(x, str) for x in names):
            example = tuple(self.default.split(","))
            raise SpecError(f"{field} is {shown(given)}. Give names, such as {example}.")
        names = [name.strip() for name in names]
        if not names or len(set(names)) < len(names) or any("," in x or not x for x in names):
            raise SpecError(
                f"{field} is {shown(given)}. Give at least one name, and each just once."
            )
        return ",".join(names)


def gradient_name(name: str) -> str:
    """Among a call's arrays."""
    return f"grad_{name}"


def given_gradients(out: Any, names: Sequence[str]) -> Arrays:
    given = out if isinstance(out, tuple | list) else (out,)
    if len(given) != len(names):
        raise SpecError(
            f"out holds {len(given)}, but the call returns {len(names)}. Give an array, or None, "
            f"for each of {', '.join(names)}."
        )
    return {gradient_name(name): x for name, x in zip(names, given, strict=True) if x is not None}
