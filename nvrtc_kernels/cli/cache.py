"""`cache`: looks into the kernel cache, and tidies it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from nvrtc_kernels.cli.output import JsonFlag, finish, print_json, say
from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import Error, SpecError
from nvrtc_kernels.core.fields import parse_size
from nvrtc_kernels.deploy.manifest import read_manifest
from nvrtc_kernels.jit import upkeep
from nvrtc_kernels.jit.bundle import open_bundle
from nvrtc_kernels.jit.entries import is_damaged, read_entry, read_label
from nvrtc_kernels.jit.upkeep import Stored
from nvrtc_kernels.plans import tuning

_DAY_SECONDS = 86_400
_MATCHES_SHOWN = 5

app = typer.Typer(
    help="Look into the kernel cache, and tidy it. Only the cache's own files are ever removed.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("list")
def list_kernels(as_json: JsonFlag = False) -> None:
    """List the kernels, the most recently used last."""
    with _cache() as cache:
        entries, records = upkeep.list_entries(cache), tuning.list_records(cache)
    rows, limit = list(map(_describe, entries)), settings.cache_limit()
    size = sum(entry.bytes for entry in entries)
    if as_json:
        totals = {"bytes": size, "limit": limit, "tuning_records": len(records)}
        return print_json({"cache": cache, "kernels": rows, **totals})
    lines = [
        "{key:.8}  {used:.16}  {0:>9}  {target!s:<8} {nvrtc!s:<5} {name}".format(
            decimal(row["bytes"]), **row
        )
        for row in rows
    ]
    room = "with no limit" if limit is None else f"of {decimal(limit)}"
    totals_line = f"{len(rows)} kernels ({decimal(size)} {room}) and {len(records)} tuning records"
    return say("\n".join([*lines, f"{cache} holds {totals_line}."]))


@app.command()
def show(
    kernel: Annotated[str, typer.Argument(help="The start of its key, or part of its name.")],
    as_json: JsonFlag = False,
) -> None:
    """Show one kernel: its folder, toolchain, registers and compiler's log."""
    with _cache() as cache:
        stored = _find(upkeep.list_entries(cache), kernel)
    if (entry := read_entry(stored.folder)) is None:
        raise Error(f"{stored.folder} is damaged. `cache prune` removes it.")
    report = _describe(stored) | {"id": entry.kernel.id, "toolchain": entry.toolchain}
    report |= {name: getattr(entry.kernel, name) for name in ("registers", "spill_bytes", "log")}
    if as_json:
        print_json(report)
    else:
        say("\n".join(f"{name:<13}{value}" for name, value in report.items()))


@app.command()
def verify(
    bundle: Annotated[Path | None, typer.Argument(help="To verify in the cache's place.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check every byte of every kernel, and each tuning record. Nothing is changed."""
    damaged: list[Path] = []
    if bundle:
        opened = open_bundle(bundle)
        read_manifest(bundle)
        checked = sum(bool(opened.kernel(each)) for each in opened.labels) + len(opened.tuning)
    else:
        with _cache() as cache:
            entries, records = upkeep.list_entries(cache), tuning.list_records(cache)
            damaged += (entry.folder for entry in entries if is_damaged(entry.folder))
            damaged += (path for path in records if tuning.is_damaged(path.read_bytes()))
        checked = len(entries) + len(records)
    if as_json:
        print_json({"checked": checked, "damaged": damaged})
    else:
        for path in damaged:
            say(f"Failed  {path} is damaged.")
        remedy = " `cache prune` removes them." * bool(damaged)
        say(f"{len(damaged)} of {checked} kernels and tuning records are damaged.{remedy}")
    finish(not damaged)


@app.command()
def prune(
    max_size: Annotated[str | None, typer.Option(help="Such as 500MB; else the limit.")] = None,
    unused_days: Annotated[
        float | None, typer.Option(min=0, help="Also remove older ones.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Remove nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove what is damaged, and then the least recently used kernels until the rest fit."""
    limit = settings.cache_limit() if max_size is None else parse_size(max_size, "--max-size")
    oldest = -1 if unused_days is None else time.time() - unused_days * _DAY_SECONDS
    with _cache() as cache:
        entries = upkeep.list_entries(cache)
        useless = {each for each in entries if each.used < oldest or is_damaged(each.folder)}
        rest = [each for each in entries if each not in useless]
        useless.update([] if limit is None else upkeep.beyond(rest, limit))
        records = [
            path for path in tuning.list_records(cache) if tuning.is_damaged(path.read_bytes())
        ]
        _remove([each for each in entries if each in useless], records, dry_run, as_json)


@app.command()
def clear(
    with_tuning: Annotated[bool, typer.Option("--tuning", help="And the tuning records.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove every kernel. Tuning records, which take a GPU to make again, stay unless asked."""
    with _cache() as cache:
        records = tuning.list_records(cache) if with_tuning else []
        _remove(upkeep.list_entries(cache), records, dry_run=False, as_json=as_json)


@contextmanager
def _cache() -> Iterator[Path]:
    if (cache := settings.cache_folder()) is None:
        raise Error(f"There is no home folder, and so no cache. Set {settings.CACHE}.")
    try:
        yield cache
    except OSError as error:
        raise Error(f"{error.filename}: {error.strerror}.") from None


def _describe(entry: Stored) -> dict[str, Any]:
    label = read_label(entry.folder)
    return {
        "name": entry.name,
        "key": entry.key,
        "target": label.get("target"),
        "nvrtc": label.get("toolchain", {}).get("nvrtc"),
        "bytes": entry.bytes,
        "used": datetime.fromtimestamp(entry.used).astimezone().isoformat(" ", "seconds"),
        "path": entry.folder,
    }


def _find(entries: list[Stored], text: str) -> Stored:
    text = Path(text).name  # a kernel's path will do too
    matches = [x for x in entries if text in (x.name, x.folder.name)] or [
        x for x in entries if x.key.startswith(text) or text in x.name
    ]
    if not matches:
        raise SpecError(f"No kernel matches {text!r}. `cache list` shows their keys and names.")
    if len(matches) > 1:
        shown = "".join(f"\n{x.key[:8]}  {x.name}" for x in matches[:_MATCHES_SHOWN])
        raise SpecError(f"{len(matches)} kernels match {text!r}. Give a key, such as:{shown}")
    return matches[0]


def _remove(entries: list[Stored], records: list[Path], dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        upkeep.remove(entries)
        tuning.remove_records(records)
    size = sum(entry.bytes for entry in entries)
    if as_json:
        kernels = [entry.folder for entry in entries]
        print_json({"kernels": kernels, "tuning_records": records, "bytes": size})
    else:
        verb = "Would remove" if dry_run else "Removed"
        say(f"{verb} {len(entries)} kernels ({decimal(size)}) and {len(records)} tuning records.")
