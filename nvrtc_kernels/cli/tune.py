"""`tune`: finds and stores a problem's fastest config."""

import typer

from nvrtc_kernels.cli.gpu import usable_device
from nvrtc_kernels.cli.operators import add_operators
from nvrtc_kernels.cli.output import JobsOption, JsonFlag, finish, print_json, say
from nvrtc_kernels.core.spec import config_table
from nvrtc_kernels.testbed.autotune import autotune, default_candidates
from nvrtc_kernels.testbed.suite import Problem

app = typer.Typer(
    help="Check and time a problem's candidates, and store the winner for later calls. "
    "Config flags narrow the candidates.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def tune_one(problem: Problem, jobs: JobsOption = None, as_json: JsonFlag = False) -> None:
    device, wanted = usable_device(), config_table(problem.config).items()
    candidates = default_candidates(problem.spec, device.target)
    if problem.config.family:
        candidates = problem.spec._candidates(device.target)
    configs = [config for config in candidates if wanted <= config_table(config).items()]
    tuning = autotune(problem.spec, configs or [problem.config], jobs=jobs, **problem.options)
    if as_json:
        trials = [
            {"config": t.config and config_table(t.config), "seconds": t.seconds, "fault": t.fault}
            for t in tuning.trials
        ]
        print_json({"gpu": device.name, "trials": trials, "record": tuning.path})
    else:
        say(f"{tuning}\nThe first is stored for {device.name}, in {tuning.path}")
    finish(not any(trial.fault for trial in tuning.trials))


add_operators(app, tune_one, tunable=True)
