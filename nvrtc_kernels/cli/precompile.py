"""`precompile`: warms the cache from a manifest."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from nvrtc_kernels.cli.output import Exit, JobsOption, JsonFlag, complain, finish, print_json, say
from nvrtc_kernels.core import settings
from nvrtc_kernels.deploy.manifest import read_manifest
from nvrtc_kernels.deploy.precompile import Warming
from nvrtc_kernels.jit.cache import is_cached
from nvrtc_kernels.jit.stats import stats

_FAILURES_SHOWN = 20


def precompile(
    file: Annotated[Path, typer.Argument(help="A manifest, in TOML.")],
    jobs: JobsOption = None,
    target: Annotated[
        list[str] | None, typer.Option(help="In place of the manifest's. May be repeated.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List, and build nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build every kernel that the manifest's specs can need. This needs no GPU."""
    started, manifest = time.perf_counter(), read_manifest(file)
    warming = Warming(manifest, target)
    kernels = [{"name": u.name, "target": u.target, "cached": is_cached(u)} for u in warming.units]
    if not dry_run:
        _build(warming, jobs)
    report = {
        "specs": len(set(manifest.entries)) + len(manifest.unsupported),
        "kernels": kernels,
        "cached": sum(bool(kernel["cached"]) for kernel in kernels),
        "compiled": stats().compiles,
        "failures": [{"spec": what, "error": str(why)} for what, why in warming.failures],
        "seconds": time.perf_counter() - started,
        "cache": settings.cache_folder(),
    }
    if as_json:
        print_json(report)
    else:
        for kernel in kernels if dry_run else ():
            say(
                "{name} for {target}".format(**kernel),
                label="Cached" if kernel["cached"] else "To build",
            )
        for what, why in warming.failures[:_FAILURES_SHOWN]:
            say(f"Failed  {what}\n    {why}")
        summary = "{specs} specs need {0} kernels: {cached} were cached, {compiled} compiled"
        say(summary.format(len(kernels), **report) + f", {len(warming.failures)} failures.")
    finish(not warming.failures)


def _build(warming: Warming, jobs: int | None) -> None:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    try:
        with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
            task = progress.add_task("Building", total=len(warming.units))
            for _ in warming.run(jobs):
                progress.advance(task)
    except KeyboardInterrupt:
        complain(f"Interrupted. The {stats().compiles} kernels that were finished are kept.")
        raise typer.Exit(Exit.INTERRUPTED) from None
