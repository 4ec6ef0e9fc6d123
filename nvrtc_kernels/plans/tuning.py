"""Tuning records: the config that won for a spec on one model of GPU.

    <cache>/tuning/v1/<GPU and kind of spec>/<extents>.json

Specs that differ only in their extents share a folder, so a call reads just those records.
"""

import hashlib
import json
import logging
import re
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import Error
from nvrtc_kernels.core.extents import bounds
from nvrtc_kernels.core.spec import Spec, Tensors, config_table
from nvrtc_kernels.jit.entries import make_folder, write_file

FORMAT_VERSION = 1

_log = logging.getLogger("nvrtc_kernels")


def store(spec: Spec, gpu: str, config: Any, seconds: float) -> Path:
    """A config of None records that the defaults won."""
    cache, remedy = settings.cache_folder(), f"Set {settings.CACHE} to a writable folder."
    if cache is None:
        raise Error(f"There is no home folder to keep the winner, {config}, in. {remedy}")
    path = _folder(cache, spec, gpu) / f"{_digest(spec)}.json"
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


def look_up(spec: Spec, tensors: Tensors, gpu: str) -> Any:
    """The winner of the narrowest tuned spec that holds this call, or None."""
    cache = settings.cache_folder()
    if cache is None:
        return None
    extents, holding = spec._extents_of(tensors), []
    try:
        for path in sorted(_folder(cache, spec, gpu).glob("*.json")):
            status = path.stat()
            record = _read(path, type(spec), (status.st_ino, status.st_mtime_ns))
            if record and record[0]._allows(extents):
                holding.append(record)
    except OSError as error:
        _log.warning("Tuning records cannot be read: %s", error)
    return min(holding, key=lambda record: _breadth(record[0]))[1] if holding else None


@lru_cache(maxsize=4096)
def _read(path: Path, spec_type: type[Spec], version: object) -> tuple[Spec, Any] | None:
    try:
        record = json.loads(path.read_bytes())
        config = record["config"] and spec_type._config_from_table(record["config"])
        return spec_type._from_table(record["spec"]), config
    except (ValueError, KeyError, TypeError, Error) as error:
        _log.warning("Ignoring the damaged tuning record %s: %s", path, error)
        return None


def _folder(cache: Path, spec: Spec, gpu: str) -> Path:
    model = re.sub(r"[^A-Za-z0-9]+", "-", gpu)
    name = f"{model}-{spec._operator}-{_digest(spec._widest())}"
    return cache / "tuning" / f"v{FORMAT_VERSION}" / name


def _digest(spec: Spec) -> str:
    """A table leaves out defaults, so a field added later does not move a record."""
    return hashlib.sha256(json.dumps(spec._table(), sort_keys=True).encode()).hexdigest()[:16]


def _breadth(spec: Spec) -> int:
    ends = (bounds(getattr(spec, name)) for name in spec._extents)
    return prod(most - least + 1 for least, most in ends)
