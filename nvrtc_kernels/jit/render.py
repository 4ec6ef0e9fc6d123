"""Turns a variant into a translation unit, and gives that its identity."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import resources
from typing import Any

import jinja2

from nvrtc_kernels.core.expressions.cpp import cpp_type, inlining, to_cpp
from nvrtc_kernels.core.kernel import BUILD_BYTES, Variant

# Without -DNDEBUG, CUTLASS's asserts make ptxas serialise wgmma.
_OPTIONS = ("-std=c++17", "-default-device", "-DNDEBUG", "--ptxas-options=-v")
_OWN_INCLUDE = re.compile(r'^#include "(nk/[^"]+)"', re.MULTILINE)

JINJA_OPTIONS: dict[str, Any] = {
    "undefined": jinja2.StrictUndefined,
    **dict.fromkeys(("trim_blocks", "lstrip_blocks", "keep_trailing_newline"), True),
}

_PACKAGE = resources.files("nvrtc_kernels")
HEADERS = _PACKAGE / "headers"


@dataclass(frozen=True)
class Unit:
    """All that NVRTC is given. Our headers travel as text, so what is hashed is what is built."""

    name: str
    source: str
    headers: dict[str, str]
    options: tuple[str, ...]
    target: str
    expression: str | None = None  # names the kernel, if `name` is only a label
    build_bytes: int = BUILD_BYTES
    build_seconds: float = 0
    purpose: str = "a source of your own"  # for the log

    @cached_property
    def id(self) -> str:
        parts = [self.name, self.source, self.headers, self.options, self.target, self.expression]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def render(variant: Variant, target: str, purpose: str = "the testbed") -> Unit:
    template = _environment().get_template(variant.template)
    source = template.render(kernel=variant, traits=variant.traits)
    unit = unit_of(variant.name, source, target)
    return replace(
        unit,
        options=unit.options + variant.options,
        build_bytes=variant.build_bytes,
        build_seconds=variant.build_seconds,
        purpose=purpose,
    )


def unit_of(name: str, source: str, target: str) -> Unit:
    return Unit(name, source, included_headers(source), _OPTIONS, target)


def included_headers(source: str) -> dict[str, str]:
    headers: dict[str, str] = {}
    wanted = _OWN_INCLUDE.findall(source)
    while wanted:
        name = wanted.pop()
        if name not in headers and (HEADERS / name).is_file():
            headers[name] = (HEADERS / name).read_text(encoding="utf-8")
            wanted += _OWN_INCLUDE.findall(headers[name])
    return headers


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(str(_PACKAGE / "templates"))
    environment = jinja2.Environment(loader=loader, **JINJA_OPTIONS)
    environment.filters.update(cpp=to_cpp, cpp_type=cpp_type, inlining=inlining)
    return environment
