"""Makes a command for each operator, whose flags are the fields of its spec and its config."""

from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from inspect import Parameter, Signature, signature
from typing import Any

import typer

from nvrtc_kernels.cli.flags import flag_of, read_flag
from nvrtc_kernels.core.spec import OPERATORS, Spec
from nvrtc_kernels.ops.families import SoleConfig
from nvrtc_kernels.testbed.suite import Problem

Action = Callable[..., None]  # it takes the problem, and then flags of its own
Defaults = Callable[[Any], dict[str, Any]]  # from a config, fields of the spec


def add_operators(
    app: typer.Typer, action: Action, tunable: bool = False, defaults: Defaults = lambda _: {}
) -> None:
    for name, spec_type in sorted(OPERATORS.items()):
        if not (tunable and spec_type._config_type is SoleConfig):
            summary = str(spec_type.__doc__).splitlines()[0]
            app.command(name.replace("_", "-"), help=summary)(_command(spec_type, action, defaults))


def _command(spec_type: type[Spec], action: Action, defaults: Defaults) -> Action:
    of_spec = {x.name: x for x in fields(spec_type)}
    of_config = {x.name: x for x in fields(spec_type._config_type)}
    of_check = spec_type._check_flags

    def command(**flags: Any) -> None:
        spec, config, options = (_take(flags, each) for each in (of_spec, of_config, of_check))
        for name in options:
            if switch := of_check[name].metadata.get("turns_on"):
                spec[switch] = True
        chosen = spec_type._config_type(**config)
        action(Problem(spec_type(**defaults(chosen) | spec), chosen, options), **flags)

    _, *own = signature(action).parameters.values()
    parameters = [flag_of(*each) for each in {**of_spec, **of_config, **of_check}.items()]
    parameters += [each.replace(kind=Parameter.KEYWORD_ONLY) for each in own]
    vars(command)["__signature__"] = Signature(parameters)
    return command


def _take(flags: dict[str, Any], declared: Mapping[str, Field[Any]]) -> dict[str, Any]:
    """Removes these flags, and returns the values of those that were given."""
    given = {name: flags.pop(name) for name in declared}
    return {name: read_flag(name, declared[name], x) for name, x in given.items() if x is not None}
