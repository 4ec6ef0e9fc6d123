"""Our two passes over Inductor's graphs. Each first runs any that the user had in its place."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from nvrtc_kernels.interop.torch import attention_operators
from nvrtc_kernels.interop.torch.backend.building import build_kernels
from nvrtc_kernels.interop.torch.backend.launch import use_launch
from nvrtc_kernels.interop.torch.backend.masks import translate_masks
from nvrtc_kernels.interop.torch.backend.products import replace_products

_log = logging.getLogger("nvrtc_kernels")


@cache
def source_digest() -> bytes:
    """Inductor's caches must miss if anything changes that a rewrite depends on."""
    digest = hashlib.sha256()
    for path in sorted(Path(str(resources.files("nvrtc_kernels"))).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


class _AfterUsers(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, of_user: Any) -> None:
        self._of_user = list(of_user) if isinstance(of_user, list | tuple) else [of_user]
        self._of_user = [each for each in self._of_user if each is not None]

    def __call__(self, graph: Graph) -> None:
        for each in self._of_user:
            each(graph)

    def uuid(self) -> Any:
        """None turns the caches off, as the user's own pass would have."""
        others = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._of_user]
        return (source_digest(), *others) if all(others) else None


class JointPass(_AfterUsers):
    """Before the forward and backward graphs are split, so that neither keeps a needless mask."""

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        translate_masks(graph)


class FinalPass(_AfterUsers):
    def __init__(self, of_user: Any, attention_left: list[str]) -> None:
        super().__init__(of_user)
        self._attention_left = attention_left

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        taken, left = replace_products(graph)
        for each in (attention_operators.forward, attention_operators.backward):
            taken += [each.name] * len(graph.find_nodes(op="call_function", target=each.operator))
        left += self._attention_left
        _log.info("Ours in a graph: %s. Left to Inductor: %s.", _counted(taken), _counted(left))
        build_kernels(graph)
        use_launch(graph)


def _counted(items: Iterable[str]) -> str:
    return "; ".join(f"{count} x {item}" for item, count in Counter(items).items()) or "nothing"
