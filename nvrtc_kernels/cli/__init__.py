"""The `nvrtc-kernels` command."""

import sys
from typing import Annotated

import typer

from nvrtc_kernels.cli import bench, cache, check, demo, doctor, precompile, render, tune
from nvrtc_kernels.cli.output import Exit, complain
from nvrtc_kernels.core.errors import BundleError, Error, NoDeviceError, SpecError, UnsupportedError
from nvrtc_kernels.jit.toolchain import RELEASE

app = typer.Typer(
    help="GPU kernels generated from a problem spec. "
    "Exits with 0 if passed, 1 if failed, 2 for bad usage or input, and 3 with no usable GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.add_typer(check.app, name="check")
app.add_typer(render.app, name="render")
app.command()(precompile.precompile)
app.add_typer(tune.app, name="tune")
app.command()(bench.bench)
app.add_typer(cache.app, name="cache")
app.command()(doctor.doctor)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"nvrtc-kernels {RELEASE}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the release."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="nvrtc-kernels")
    except Error as error:
        complain(str(error))
        if isinstance(error, NoDeviceError):
            sys.exit(Exit.NO_GPU)
        is_bad_input = isinstance(error, SpecError | UnsupportedError | BundleError)
        sys.exit(Exit.BAD_INPUT if is_bad_input else Exit.FAILED)
    except MemoryError:
        complain("The host has too little memory for this problem. Use a smaller one.")
        sys.exit(Exit.BAD_INPUT)
