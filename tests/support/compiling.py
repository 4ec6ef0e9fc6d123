"""Compiles with the back end, and reads its log."""

import logging
import re
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from unittest.mock import patch

import torch
from torch._inductor import compile_fx, config

from nvrtc_kernels.interop.torch import backend as package


def interpreted(graph, examples, **_):
    """In place of Inductor's code generator, which takes seconds for each graph."""
    with compile_fx.V.set_fake_mode(torch._guards.detect_fake_mode(examples)), torch.no_grad():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, examples)
        compile_fx._recursive_post_grad_passes(graph)

    def run(arguments):
        with torch.no_grad():
            return graph(*arguments)

    run._boxed_call = True
    return run


def without_codegen(graph, examples, **options):
    compile_graph = partial(compile_fx.compile_fx, inner_compile=interpreted)
    with patch.object(package, "compile_fx", compile_graph):
        return package.backend(graph, examples, **options)


class Log(BufferingHandler):
    @property
    def lines(self):
        messages = (record.getMessage() for record in self.buffer)
        return [each for each in messages if each.startswith("Ours in a graph")]

    def _items(self, side):
        sides = (re.fullmatch(r"Ours.*?: (.*)\. Left.*?: (.*)\.", x)[side] for x in self.lines)
        items = (item.split(" x ", 1) for x in sides for item in x.split("; ") if x != "nothing")
        return [item for count, item in items for _ in range(int(count))]

    ours = property(lambda self: self._items(1))
    left = property(lambda self: self._items(2))


@contextmanager
def logged(caches=False):
    logger, log = logging.getLogger("nvrtc_kernels"), Log(10**6)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    settings = {"fx_graph_cache": caches, "compile_threads": 1}
    try:
        with config.patch(settings), torch._functorch.config.patch(enable_autograd_cache=caches):
            yield log
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)


def results_and_gradients(function, leaves):
    results = torch.utils._pytree.tree_leaves(function())
    tracked = [x for x in results if x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in tracked]
    found = (
        torch.autograd.grad(tracked, leaves, upstream, materialize_grads=True) if tracked else ()
    )
    return [x.detach().clone() for x in (*results, *found)]


def assert_as_near_as_eager(found, eager, exact):
    """Each lies at most three times as far from the exact value, or within a few roundings."""
    share = 2**-7 if any(each.dtype is torch.bfloat16 for each in eager) else 2**-17
    for i, (x, y, z) in enumerate(zip(found, eager, exact, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        error, allowed = (x.double() - z.double()).norm(), 3 * (y.double() - z.double()).norm()
        assert error <= allowed + share * z.double().norm(), (i, error, allowed)
