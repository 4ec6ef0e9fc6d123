"""Prints the memory that a training step of each layer in `bench moe` takes, beside PyTorch's."""

from functools import partial

import torch

from nvrtc_kernels.testbed.bench.moe import LAYERS, ours, stock

TOKENS = 8192


def megabytes(layer, leaves):
    """What the forward pass keeps, and the step's peak, beside the leaves and their gradients."""
    dy = torch.randn_like(leaves[0])
    torch.autograd.grad(layer(*leaves), leaves, dy)  # compiles
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = layer(*leaves)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    gradients = sum(each.nbytes for each in torch.autograd.grad(y, leaves, dy))
    return kept / 1e6, (torch.cuda.max_memory_allocated() - before - gradients) / 1e6


def main():
    print("| layer | ours | eager PyTorch | Inductor |\n| --- | ---: | ---: | ---: |")
    for layer in LAYERS:
        torch.compiler.reset()
        x, experts, weights = layer.tokens(TOKENS)
        leaves = [each.requires_grad_() for each in (x, weights, *layer.weights())]
        sides = ours, stock, torch.compile(stock, dynamic=False, fullgraph=True)
        found = (megabytes(partial(side, experts), leaves) for side in sides)
        print(
            "",
            layer.case(TOKENS)[0],
            *("{:,.0f} / {:,.0f}".format(*x) for x in found),
            "",
            sep=" | ",
        )


if __name__ == "__main__":
    main()
