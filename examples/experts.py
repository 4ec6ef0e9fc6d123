"""Trains a mixture-of-experts layer, and then serves it in 4 bits from one CUDA graph."""

import torch

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt

count, top, hidden, width = 16, 4, 512, 256
torch.manual_seed(0)
torch.set_default_device("cuda")
router = (torch.randn(count, hidden) / hidden**0.5).requires_grad_()
gate_up = (torch.randn(count, 2 * width, hidden) / hidden**0.5).requires_grad_()
down = (torch.randn(count, hidden, width) / width**0.5).requires_grad_()


def route(x):
    scores, experts = (x.float() @ router.T).topk(top)
    return experts, scores.softmax(-1)


# The layer learns to reverse its tokens' channels.
optimizer, losses = torch.optim.Adam([router, gate_up, down], lr=3e-3), []
for _ in range(150):
    x = torch.randn(4096, hidden)
    with torch.autocast("cuda", torch.bfloat16):
        y = nkt.moe(x, *route(x), gate_up.mT, down.mT, fused="concatenated")
    losses.append((y - x.flip(1)).square().mean())
    optimizer.zero_grad()
    losses[-1].backward()
    optimizer.step()
print(f"The loss fell from {losses[0].item():.2f} to {losses[-1].item():.2f}.")
assert losses[-1] < losses[0]

with torch.no_grad():
    matrices = [each.detach() for each in (*gate_up.chunk(2, 1), down)]
    gate, up, out = (nk.quantize_weights(each, "mxfp4").mT for each in matrices)
    x, graph = torch.randn(8, hidden).bfloat16(), torch.cuda.CUDAGraph()
    route(x)  # cuBLAS must not start within a capture
    with torch.cuda.graph(graph):
        y = nk.moe(x, *route(x), (gate, up), out)

    x.normal_()  # other tokens, which choose other experts
    graph.replay()
    gate, up, out = (each.bfloat16().mT for each in matrices)
    wide = nk.moe(x, *route(x), (gate, up), out)
error = (y - wide).norm() / wide.norm()
print(f"In 4 bits, the result moves by {error:.0%}.")
assert error < 0.3
