"""Kernel families. An operator has a folder of them, and each module there is one family."""

from abc import ABC
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.targets import Target


class Family(ABC):
    """A family is a class, named `FAMILY` in its module, and its instances are its kernels."""

    family: ClassVar[str]  # the module's name
    only_on: ClassVar[Target | None] = None
    priority: ClassVar[int] = 0  # of those that run on a target, the highest is its default

    @classmethod
    def runs_on(cls, target: Target) -> bool:
        return cls.only_on is None or cls.only_on.name == target.name


Kernel = TypeVar("Kernel", bound=Family)


class Families(Generic[Kernel]):
    def __init__(self, package: ModuleType) -> None:
        self._package = package

    def running_on(self, target: Target) -> list[type[Kernel]]:
        """The default first."""
        return [family for family in self._by_name.values() if family.runs_on(target)]

    def choose(self, name: str | None, target: Target) -> type[Kernel]:
        usual = self.running_on(target)[0]
        family = self._by_name[name] if name else usual
        if family.only_on and not family.runs_on(target):
            raise UnsupportedError(
                f"The target is {target.name}, but the {name} family's kernels need "
                f"{family.only_on}. Leave the family out, or use {usual.family!r}."
            )
        return family

    @cached_property
    def _by_name(self) -> dict[str, type[Kernel]]:
        modules = iter_modules(self._package.__path__, f"{self._package.__name__}.")
        found = sorted((import_module(x.name).FAMILY for x in modules), key=lambda x: -x.priority)
        return {each.family: each for each in found}


def family_field(folder: Path) -> Any:
    """It only lists the folder, because the families import the config that has this field."""
    return declare.choice([each.name for each in iter_modules([str(folder)])], "The kernel family.")


def stages_field() -> Any:
    return declare.count("Of the pipeline in shared memory, or auto.", least=2)


@dataclass(frozen=True, kw_only=True)
class SoleConfig:
    """For an operator that has one kernel, and so nothing to choose."""

    family: str | None = declare.choice(("portable",), "The kernel family.")

    def __post_init__(self) -> None:
        declare.parse_fields(self)


class SoleKernelSpec(Spec):
    _config_type = SoleConfig

    def _candidates(self, target: Target) -> list[SoleConfig]:
        return [SoleConfig(family="portable")]
