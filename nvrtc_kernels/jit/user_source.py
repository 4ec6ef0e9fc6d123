"""Turns a user's own CUDA C++ into a translation unit."""

import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.render import JINJA_OPTIONS, Unit, included_headers, unit_of

_PRELUDE = "nk/cutlass/prelude.cuh"
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]*)', re.MULTILINE)
_TARGET = re.compile(r"(?:sm|compute)_([0-9]{2,3})[af]?")
_IN_MEMORY = "The cache cannot see a file change, so give its text in `headers`."
_REFUSED_OPTIONS = {
    r"-I|--?include|--pre-include": _IN_MEMORY,
    r"-arch|--gpu-architecture": "Use `target`.",
}


def user_unit(
    source: str,
    name: str,
    target: str,
    options: Sequence[str],
    headers: Mapping[str, str],
    values: Mapping[str, Any] | None,
) -> Unit:
    source, expression = _code(source, "source"), _code(name, "name").strip()
    if not expression or "\n" in expression:
        raise SpecError(f'name is {name!r}. Give the kernel\'s name, such as "scale<float>".')
    if values is not None:
        source = _code(_render(source, values), "The rendered source")
    if not isinstance(headers, Mapping):
        raise SpecError(f"headers is a {type(headers).__name__}. Give a dict from name to text.")
    texts = {_code(key, "A header's name"): _code(text, key) for key, text in headers.items()}
    included = [path for text in (source, *texts.values()) for path in _INCLUDE.findall(text)]
    for path in included:
        if path.startswith("/") and path not in texts:
            raise SpecError(f"The source includes {path!r}. {_IN_MEMORY}")

    label = "_".join(re.findall(r"[A-Za-z0-9]+", expression))[:64] or "kernel"
    unit = unit_of(label, source, _target(target))
    extra = _options(options)
    if any(path.startswith("cutlass/") for path in included):
        texts |= included_headers(f'#include "{_PRELUDE}"')
        extra.append(f"--pre-include={_PRELUDE}")
    # NVRTC warns of an option that is given twice, so the user's takes the place of ours.
    overridden = {_option_name(option) for option in extra if _option_name(option) == "std"}
    kept = [option for option in unit.options if _option_name(option) not in overridden]
    return replace(
        unit, headers=unit.headers | texts, options=(*kept, *extra), expression=expression
    )


def _code(given: object, field: str) -> str:
    """Without the byte-order mark and line ends that an editor may have left."""
    if not isinstance(given, str):
        raise SpecError(f"{field} is a {type(given).__name__}. Give the text itself, as a str.")
    if re.search("[\0\ud800-\udfff]", given):
        raise SpecError(f"{field} holds a NUL or a broken character. Check its file's encoding.")
    return given.removeprefix("\ufeff").replace("\r\n", "\n")


def _render(template: str, values: object) -> str:
    if not isinstance(values, Mapping):
        raise SpecError(f"values is a {type(values).__name__}. Give a dict from name to value.")
    try:
        return jinja2.Environment(**JINJA_OPTIONS).from_string(template).render(values)
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (lines[-1] if lines else "?")
        raise SpecError(f"Line {line} of the template cannot be rendered: {error}.") from error


def _target(given: object) -> str:
    name, known = str(given).strip().lower(), toolchain.architectures()
    match = _TARGET.fullmatch(name)
    if not match or int(match[1]) not in known:
        raise SpecError(
            f"target is {given!r}. Give sm_XX for a cubin or compute_XX for PTX alone, "
            f"with XX one of {known}, as in sm_90a."
        )
    return name


def _options(given: object) -> list[str]:
    if not isinstance(given, tuple | list):
        raise SpecError(f'options is {given!r}. Give a list, such as ["-DSIZE=4"].')
    options = [_code(option, "An option").strip() for option in given]
    for option in options:
        for pattern, remedy in _REFUSED_OPTIONS.items():
            if re.match(pattern, option):
                raise SpecError(f"options holds {option!r}. {remedy}")
    return options


def _option_name(option: str) -> str:
    return option.lstrip("-").partition("=")[0]
