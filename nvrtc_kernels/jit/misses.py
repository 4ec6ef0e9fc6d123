"""Says why the cache lacks a kernel."""

from pathlib import Path

from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.bundle import given_bundle
from nvrtc_kernels.jit.entries import RECORD, entry_folder, read_label
from nvrtc_kernels.jit.render import Unit


def explain_miss(cache: Path | None, unit: Unit) -> str:
    reasons = [_in_cache(cache, unit) if cache else "there is no cache folder"]
    if bundle := given_bundle():
        is_stale = any(label[:2] == (unit.name, unit.target) for label in bundle.labels.values())
        reasons.append(
            f"{bundle.path} has another version of it, from release {bundle.release}, and "
            "precompile can rebuild that bundle"
            if is_stale
            else f"{bundle.path} lacks it"
        )
    return "; ".join(reasons)


def _in_cache(cache: Path, unit: Unit) -> str:
    folder = entry_folder(cache, unit)
    try:
        if (folder / RECORD).exists():
            return "its entry in the cache is damaged"
        namesakes = [x for x in map(read_label, folder.parent.glob(f"{unit.name}-*")) if x]
    except OSError as error:
        return f"the cache cannot be read ({error.strerror})"
    for label in namesakes:
        if label["id"] == unit.id:
            changed = label["toolchain"].items() ^ toolchain.versions().items()
            versions = (f"{name} {label['toolchain'].get(name)}" for name in sorted(dict(changed)))
            return f"the cache has it only from another toolchain, with {', '.join(versions)}"
    targets = sorted({str(label["target"]) for label in namesakes})
    if unit.target in targets:
        return "the cache has that name only with another source, headers or options"
    if targets:
        return f"the cache has it only for {', '.join(targets)}"
    return "the cache has never held it, or has evicted it"
