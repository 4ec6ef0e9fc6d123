"""Tuning records: the config that won for a spec on one model of GPU.

    <cache>/tuning/v1/<GPU and kind of spec>/<extents>.json

Specs that differ only in their extents share a folder, so a call reads just those records. A bundle
holds records under the same two names.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import Error, SpecError
from nvrtc_kernels.core.extents import bounds
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.spec import Spec, config_table, require_known_keys
from nvrtc_kernels.core.tensor import Tensors
from nvrtc_kernels.jit.bundle import given_bundle
from nvrtc_kernels.jit.entries import make_folder, write_file

FORMAT_VERSION = 1

_FIELDS: dict[str, Any] = {
    "format": int,
    "gpu": str,
    "operator": str,
    "spec": dict,
    "config": dict | None,
    "seconds": int | float,
}
_OWN_NAME = re.compile(r"[\w-]+-[0-9a-f]{16}/[0-9a-f]{16}\.json")

_log = logging.getLogger("nvrtc_kernels")


class Record(NamedTuple):
    name: str
    content: bytes
    spec: Spec
    config: Any


def store(spec: Spec, gpu: str, config: Any, seconds: float) -> Path:
    """A config of None records that the defaults won."""
    cache, remedy = settings.cache_folder(), f"Set {settings.CACHE} to a writable folder."
    if cache is None:
        raise Error(f"There is no home folder to keep the winner, {config}, in. {remedy}")
    path = _root(cache) / f"{_model(gpu)}-{_kind(spec)}" / f"{_digest(spec)}.json"
    record = {
        "format": FORMAT_VERSION,
        "gpu": gpu,
        "operator": spec._operator,
        "spec": spec._table(),
        "config": config and config_table(config),
        "seconds": seconds,
    }
    try:
        make_folder(cache, path.parent)
        write_file(path, json.dumps(record, indent=1).encode() + b"\n")
    except OSError as error:
        raise Error(f"The winner, {config}, cannot be stored: {error}. {remedy}") from error
    return path


def look_up(spec: Spec, tensors: Tensors, options: Options, gpu: str) -> Any:
    """The winner of the narrowest tuned spec that holds this call, or None."""
    extents = spec._extents_of(tensors, options)
    holding = [each for each in records_like(spec, gpu) if each.spec._allows(extents)]
    return min(holding, key=lambda each: _breadth(each.spec)).config if holding else None


def records_like(
    spec: Spec, gpu: str | None = None, others: Mapping[str, bytes] | None = None
) -> list[Record]:
    """Of specs that differ from this one only in their extents, for one model of GPU or for all.

    The cache's take the place of the bundle's, and of `others`.
    """
    bundle, cache = given_bundle(), settings.cache_folder()
    folder = f"{_model(gpu) if gpu else '*'}-{_kind(spec)}"
    given = {**(bundle.tuning if bundle else {}), **(others or {})}
    contents = {name: x for name, x in given.items() if Path(name).match(f"{folder}/*.json")}
    try:
        for path in _root(cache).glob(f"{folder}/*.json") if cache else ():
            contents[f"{path.parent.name}/{path.name}"] = path.read_bytes()
    except OSError as error:
        _log.warning("Tuning records cannot be read: %s", error)
    records = (read_record(name, contents[name], type(spec)) for name in sorted(contents))
    return list(filter(None, records))


@lru_cache(maxsize=4096)
def read_record(name: str, content: bytes, spec_type: type[Spec]) -> Record | None:
    if is_damaged(content):
        _log.warning("Ignoring the damaged tuning record %s.", name)
        return None
    record = json.loads(content)
    try:
        require_known_keys(record, list(_FIELDS), "A record")
        if record["format"] != FORMAT_VERSION:
            raise SpecError(f"Its format is {record['format']}.")
        config = record["config"] and spec_type._config_from_table(record["config"])
        return Record(name, content, spec_type._from_table(record["spec"]), config)
    except (ValueError, TypeError, Error) as error:
        _log.warning("Skipping the tuning record %s, of a later release: %s", name, error)
        return None


def is_damaged(content: bytes) -> bool:
    """One that is whole but not understood is not damaged: a later release may have written it."""
    try:
        record = json.loads(content)
        if record["format"] > FORMAT_VERSION:
            return False
        return not all(isinstance(record[name], kind) for name, kind in _FIELDS.items())
    except (ValueError, KeyError, TypeError, RecursionError):
        return True


def overlaps(tuned: Spec, spec: Spec) -> bool:
    """Whether some call lies within both."""
    pairs = ((bounds(getattr(tuned, name)), bounds(getattr(spec, name))) for name in spec._extents)
    return all(max(a[0], b[0]) <= min(a[1], b[1]) for a, b in pairs)


def list_records(cache: Path) -> list[Path]:
    paths = (path for path in _root(cache).glob("*/*.json") if not path.parent.is_symlink())
    return sorted(x for x in paths if _OWN_NAME.fullmatch(f"{x.parent.name}/{x.name}"))


def remove_records(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
        with suppress(OSError):  # it holds more
            path.parent.rmdir()


def _root(cache: Path) -> Path:
    return cache / "tuning" / f"v{FORMAT_VERSION}"


def _model(gpu: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", gpu)


@lru_cache(maxsize=1024)
def _kind(spec: Spec) -> str:
    return f"{spec._operator}-{_digest(spec._widest())}"


def _digest(spec: Spec) -> str:
    """A table leaves out defaults, so a field added later does not move a record."""
    return hashlib.sha256(json.dumps(spec._table(), sort_keys=True).encode()).hexdigest()[:16]


def _breadth(spec: Spec) -> int:
    ends = (bounds(getattr(spec, name)) for name in spec._extents)
    return prod(most - least + 1 for least, most in ends)
