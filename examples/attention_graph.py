"""Padded causal attention in a CUDA graph of your own, which is then updated to other buffers."""

import torch
from cuda.bindings import driver

import nvrtc_kernels as nk

plan = nk.Plan(nk.AttentionSpec(head_dim=128, dtype="fp16", causal=True))


def checked(reply):
    status, *values = reply
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def new_problem():
    """A launch on fresh buffers, the buffers that it writes, and what a direct call gives."""
    q, k, v = torch.randn(3, 3, 4, 1024, 128, dtype=torch.float16, device="cuda")
    lengths = torch.full((3,), 20, dtype=torch.int32, device="cuda")
    options = {"scale": 0.123, "seq_len_q": lengths, "seq_len_kv": lengths, "return_stats": True}
    out = torch.empty_like(q), torch.empty(3, 4, 1024, device="cuda")
    direct = nk.attention(q, k, v, causal=True, **options)
    return plan.bind(q, k, v, out=out, **options), out, direct


stream = torch.cuda.current_stream().cuda_stream

launch, first, direct = new_problem()
graph = checked(driver.cuGraphCreate(0))
launch.populate_graph(graph)
executable = checked(driver.cuGraphInstantiate(graph, 0))
checked(driver.cuGraphLaunch(executable, stream))
assert all(map(torch.equal, first, direct))

launch, second, direct = new_problem()
launch.update_graph(graph)
checked(driver.cuGraphExecUpdate(executable, graph))
checked(driver.cuGraphLaunch(executable, stream))
assert all(map(torch.equal, second, direct))
assert not torch.equal(first[0], second[0])

# nk.Graph does the same, with no driver calls of yours.
ours = nk.Graph([launch])
launch, third, direct = new_problem()
ours.update([launch])
ours.launch()
assert all(map(torch.equal, third, direct))
print("Each graph equals its direct call, bit for bit.")
