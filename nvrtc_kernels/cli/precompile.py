"""`precompile`: warms the cache from a manifest, and can write a bundle."""

import time
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from nvrtc_kernels.cli.output import Exit, JobsOption, JsonFlag, complain, finish, print_json, say
from nvrtc_kernels.core import settings
from nvrtc_kernels.deploy.cluster import dask_executor
from nvrtc_kernels.deploy.manifest import read_manifest
from nvrtc_kernels.deploy.precompile import Warming
from nvrtc_kernels.jit.batch import EXECUTOR_REQUESTS
from nvrtc_kernels.jit.cache import is_cached
from nvrtc_kernels.jit.stats import stats

_FAILURES_SHOWN = 20


def precompile(
    file: Annotated[Path, typer.Argument(help="A manifest in TOML, or a bundle to rebuild.")],
    jobs: JobsOption = None,
    target: Annotated[
        list[str] | None, typer.Option(help="In place of the manifest's. May be repeated.")
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(help="Also write the kernels and their tuning to this file.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="The address of a Dask cluster to compile on.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List, and build nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build every kernel that the manifest's specs can need. This needs no GPU."""
    started, manifest = time.perf_counter(), read_manifest(file)
    warming = Warming(manifest, target, bundle)
    kernels = [{"name": u.name, "target": u.target, "cached": is_cached(u)} for u in warming.units]
    if scheduler is not None and not dry_run:
        with dask_executor(scheduler) as (executor, slots):
            _build(warming, jobs or max(2 * slots, EXECUTOR_REQUESTS), executor)
    elif not dry_run:
        _build(warming, jobs)
    written = None if dry_run or warming.failures else warming.bundle
    report = {
        "specs": len(set(manifest.entries)) + len(manifest.unsupported),
        "kernels": kernels,
        "cached": sum(bool(kernel["cached"]) for kernel in kernels),
        "compiled": stats().compiles,
        "fetched": stats().shared_hits,
        "failures": [{"spec": what, "error": str(why)} for what, why in warming.failures],
        "seconds": time.perf_counter() - started,
        "cache": settings.cache_folder(),
        "bundle": written,
    }
    if as_json:
        print_json(report)
    else:
        for kernel in kernels if dry_run else ():
            label = "Cached" if kernel["cached"] else "To build"
            say("{name} for {target}".format(**kernel), label=label)
        for what, why in warming.failures[:_FAILURES_SHOWN]:
            say(f"Failed  {what}\n    {why}")
        summary = "{specs} specs need {0} kernels: {cached} were cached, {compiled} compiled"
        summary += ", {fetched} fetched" * bool(settings.shared_cache_url())
        say(summary.format(len(kernels), **report) + f", {len(warming.failures)} failures.")
        if written:
            size, records = decimal(written.stat().st_size), len(warming.records)
            say(f"Wrote {written}: {size}, with {records} tuning records.")
        elif bundle and not dry_run:
            say("No bundle was written.")
    finish(not warming.failures)


def _build(warming: Warming, jobs: int | None, executor: Executor | None = None) -> None:
    try:
        warming.run_with_progress(jobs, executor)
    except KeyboardInterrupt:
        complain(f"Interrupted. The {stats().compiles} kernels that were finished are kept.")
        raise typer.Exit(Exit.INTERRUPTED) from None
