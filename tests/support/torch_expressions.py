"""Runs an expression as Python, on PyTorch's tensors, so that autograd can follow it."""

import ast

import torch
import torch.nn.functional as F


def on_tensors(function):
    def call(*arguments):
        device = next(x.device for x in arguments if isinstance(x, torch.Tensor))
        return function(*(torch.as_tensor(x, device=device) for x in arguments))

    return call


SAME_NAMES = "abs exp exp2 log log1p sqrt rsqrt tanh erf sigmoid relu sin cos floor where clip"
FUNCTIONS = {name: getattr(torch, name) for name in SAME_NAMES.split()} | {
    "min": on_tensors(torch.minimum),
    "max": on_tensors(torch.maximum),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "ndtr": torch.special.ndtr,
    "fma": lambda x, y, z: x * y + z,
}


class Indexed:
    """An index outside it reads 0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getitem__(self, given):
        given = given if isinstance(given, tuple) else (given,)
        indices = [torch.as_tensor(x, device=self.tensor.device) for x in given]
        nearest = [x.clamp(0, size - 1) for x, size in zip(indices, self.tensor.shape, strict=True)]
        value = self.tensor[tuple(nearest)]
        for index, inside in zip(indices, nearest, strict=True):
            value = value * (index == inside)
        return value


def evaluate(text, names):
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript):
            call = ast.Call(ast.Name("Indexed", ast.Load()), [node.value], [])
            node.value = call
    code = compile(ast.fix_missing_locations(tree), "<expression>", "eval")
    return eval(code, FUNCTIONS | {"Indexed": Indexed} | names)
