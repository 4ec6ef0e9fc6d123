"""Gives an operator a gradient that holds in eager mode, torch.compile and torch.func."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, is_grad_enabled

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.eager import is_plain_eager

Named = dict[str, Any]  # an operator's arguments
Place = tuple[str, int | None]  # a parameter, and an index if it is a list
Tensors = Sequence[Any]
# From the arguments, the results, their gradients and the places that need one, those gradients.
Rule = Callable[[Named, Tensors, Tensors, list[Place]], Mapping[Place, Tensor]]


DIFFERENTIABLES: dict[str, "Differentiable"] = {}


class Differentiable:
    """It takes what `schema.define` does, and returns a tuple or a list. With no `rule`, it is
    itself a gradient, and refuses to be differentiated again. All tensors are saved, but for
    the first `unsaved_results`."""

    def __init__(
        self,
        name: str,
        types: Mapping[str, str],
        results: str,
        run: schema.Kernel,
        allocate: schema.Kernel,
        rule: Rule | None = None,
        unsaved_results: int = 0,
    ) -> None:
        self.names, self.rule = list(types), rule or partial(_refuse_second_derivative, name)
        self.operator = schema.define(name, types, results, run, allocate)
        self.name, self._run, self.allocate = name, run, allocate
        self.unsaved_results = unsaved_results
        DIFFERENTIABLES[name] = self
        torch.library.register_autograd(self.operator, self._backward, setup_context=self._save)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            is_transformed = _are_functorch_transforms_active()
            return _untraced(self.name, *arguments) if is_transformed else self.operator(*arguments)
        layout, tensors = Layout.of(self, arguments)
        if _are_functorch_transforms_active():
            return _Transformable.apply(layout, *tensors)
        if not is_plain_eager(*tensors):
            return self.operator(*arguments)
        if is_grad_enabled() and any(each.requires_grad for each in tensors):
            return _Eager.apply(layout, *tensors)
        return self.skipping_dispatcher(layout.named(tensors))

    def skipping_dispatcher(self, named: Named) -> Any:
        self._run(results := self.allocate(**named), **named)
        return results

    def _save(self, ctx: Any, inputs: Tensors, output: Tensors) -> None:
        _save(ctx, *Layout.of(self, inputs), output)

    def _backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        gradients = tuple(gradients[0]) if isinstance(gradients[0], list) else gradients
        needs = dict(zip(self.names, ctx.needs_input_grad, strict=True))
        found = _apply_rule(ctx, gradients, [place for place, x in places_of(needs) if x])
        return tuple(
            [found.get((name, i)) for i in range(len(x))]
            if type(x) is list
            else found.get((name, None))
            for name, x in needs.items()
        )


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _untraced(name: str, *arguments: Any) -> Any:
    """Dynamo cannot follow a `Layout` into an autograd function, but the tracer after it can."""
    return DIFFERENTIABLES[name](*arguments)


class Layout:
    """A call's arguments with the tensors taken out, since autograd does not look into lists."""

    def __init__(self, function: Differentiable, others: Named, places: list[Place]) -> None:
        self.function, self._others, self.places = function, others, places

    @staticmethod
    def of(function: Differentiable, arguments: Tensors) -> tuple["Layout", list[Tensor]]:
        named = dict(zip(function.names, arguments, strict=True))
        tensors = {place: x for place, x in places_of(named) if isinstance(x, Tensor)}
        others = Layout(function, named, list(tensors)).named([None] * len(tensors))
        return Layout(function, others, list(tensors)), list(tensors.values())

    def named(self, tensors: Tensors) -> Named:
        named = self._others.copy()
        for (name, i), x in zip(self.places, tensors, strict=True):
            named[name] = x if i is None else [*named[name][:i], x, *named[name][i + 1 :]]
        return named


def places_of(named: Named) -> Iterator[tuple[Place, Any]]:
    for name, value in named.items():
        if isinstance(value, list):  # a traced graph has its own subclass
            yield from (((name, i), each) for i, each in enumerate(value))
        elif value is not None:
            yield (name, None), value


def _save(ctx: Any, layout: Layout, tensors: Tensors, results: Tensors) -> None:
    ctx.layout = layout
    ctx.set_materialize_grads(False)
    unsaved = layout.function.unsaved_results
    ctx.save_for_backward(*tensors, *[None] * unsaved, *results[unsaved:])


def _apply_rule(ctx: Any, gradients: Tensors, wanted: list[Place]) -> Mapping[Place, Tensor]:
    layout, saved = ctx.layout, ctx.saved_tensors
    count = len(layout.places)
    rule: Rule = layout.function.rule
    return rule(layout.named(saved[:count]), saved[count:], gradients, wanted)


def _flat_backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    places, needs = ctx.layout.places, ctx.needs_input_grad[1:]
    found = _apply_rule(ctx, gradients, [x for x, need in zip(places, needs, strict=True) if need])
    return None, *map(found.get, places)


def _refuse_second_derivative(name: str, *_: Any) -> Mapping[Place, Tensor]:
    other = "scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)"
    raise UnsupportedError(
        f"{name.removesuffix('_backward')} has no second derivative. For one, use PyTorch's "
        f"{other if 'attention' in name else 'own operators'}."
    )


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, layout: Layout, *tensors: Tensor) -> Any:
        results = tuple(layout.function.skipping_dispatcher(layout.named(tensors)))
        _save(ctx, layout, tensors, results)
        return results

    backward = staticmethod(_flat_backward)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """torch.func cannot use a gradient that is registered with an operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(layout: Layout, *tensors: Tensor) -> Any:
        return tuple(layout.function.operator(*layout.named(tensors).values()))

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_flat_backward)
