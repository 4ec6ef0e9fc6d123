"""One of the two processes of a distributed test. With no GPU, it runs on mocks of the kernels.

python -m tests.support.ranks <check> <rank> <a file for the two to meet in>
"""

import copy
import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import nvrtc_kernels.interop.torch as nkt
from tests.support import torch_mocks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def assert_near(got, wanted):
    assert (got.float() - wanted.float()).norm() <= 2**-6 * wanted.float().norm()


def compare(mesh, function, tensors, placements, result=None):
    """If the `result`'s placement is given, the forward call must not communicate."""
    whole = [each.clone().requires_grad_() for each in tensors]
    parts = [
        distribute_tensor(x, mesh, [at]).requires_grad_()
        for x, at in zip(tensors, placements, strict=True)
    ]
    with CommDebugMode() as traffic:
        got = function(*parts)
    assert result is None or (got.placements, traffic.get_total_counts()) == ((result,), 0)
    got, wanted = got.full_tensor(), function(*whole)
    assert_near(got, wanted)
    upstream = torch.randn_like(wanted)
    pairs = (torch.autograd.grad(y, x, upstream) for y, x in ((got, parts), (wanted, whole)))
    for ours, exact in zip(*pairs, strict=True):
        assert_near(ours.full_tensor(), exact)


def dtensors(mesh):
    q, (k, v), bias, sinks = (
        normal(4, 8, 40, 64),
        normal(2, 4, 4, 40, 64),
        normal(8, 40, 40),
        normal(8),
    )
    whole, by_batch, by_head = Replicate(), Shard(0), Shard(1)

    def biased(q, k, v, bias, sinks):
        return nkt.attention(q, k, v, bias=bias, sinks=sinks, causal=True)

    compare(mesh, biased, (q, k, v, bias, sinks), [by_batch] * 3 + [whole] * 2, by_batch)
    compare(mesh, biased, (q, k, v, bias, sinks), [by_head] * 3 + [Shard(0)] * 2, by_head)
    drop_in = partial(nkt.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    compare(mesh, drop_in, (q, k, v), [by_head] * 3, by_head)
    offsets = distribute_tensor(torch.tensor([0, 15, 40], device=DEVICE).int(), mesh, [whole])

    def varlen(q, k, v):
        return nkt.attention_varlen(
            q, k, v, offsets if hasattr(q, "placements") else offsets.to_local()
        )

    compare(
        mesh, varlen, [x[0].transpose(0, 1).contiguous() for x in (q, k, v)], [by_head] * 3, by_head
    )

    # None of these can run on its own shard.
    compare(mesh, nkt.attention, (q, k, v), [Shard(2)] * 3)
    compare(mesh, nkt.attention, (q[:, :6], k[:, :3], v[:, :3]), [by_head] * 3)
    for placement in (by_batch, by_head):
        compare(mesh, partial(nkt.attention, dropout=0.5, seed=1), (q, k, v), [placement] * 3)

    layer = normal(6, 40, 64), normal(96, 64), normal(96)
    compare(mesh, nkt.linear, layer, (Shard(0), whole, whole), Shard(0))
    compare(mesh, nkt.linear, layer, (whole, Shard(0), Shard(0)), Shard(2))
    compare(mesh, nkt.linear, layer, (Shard(2), Shard(1), whole), Partial())


def models(mesh):
    from tests.interop.test_transformers import make_model, on_ours

    alone, tokens = (
        on_ours(make_model("llama", DEVICE)).train(),
        torch.randint(256, (4, 90), device=DEVICE),
    )
    replicated, sharded = copy.deepcopy(alone), copy.deepcopy(alone)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    alone(tokens, labels=tokens).loss.backward()
    own = tokens.chunk(mesh.size())[dist.get_rank()]
    for model in (torch.nn.parallel.DistributedDataParallel(replicated), sharded):
        model(own, labels=own).loss.backward()
        for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(got.grad.full_tensor() if model is sharded else got.grad, wanted.grad)


def compiled(mesh):
    from nvrtc_kernels.interop.torch.backend import backend
    from tests.interop.test_backend import Block
    from tests.support.compiling import logged, without_codegen

    alone = torch.nn.Sequential(Block(), Block()).to(DEVICE, torch.bfloat16)
    replicated, sharded, x = copy.deepcopy(alone), copy.deepcopy(alone), normal(4, 640, 64).detach()
    chosen = backend if DEVICE == "cuda" else without_codegen
    for block in sharded:
        block.compile(backend=chosen)
        fully_shard(block, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    # Small buckets make Dynamo cut the graph.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**14
    replicated = torch.nn.parallel.DistributedDataParallel(replicated, bucket_cap_mb=0.03)
    alone(x).float().square().mean().backward()
    for model in (torch.compile(replicated, backend=chosen), sharded):
        with logged() as log:
            model(x.chunk(mesh.size())[dist.get_rank()]).float().square().mean().backward()
        assert ("attention_backward" in log.ours, log.left) == (True, [])
        for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(got.grad.full_tensor() if model is sharded else got.grad, wanted.grad)


if __name__ == "__main__":
    check, rank, path = sys.argv[1:]
    # NCCL lets only one process use a GPU.
    backend, size = ("nccl", 1) if DEVICE == "cuda" else ("gloo", 2)
    if DEVICE == "cpu":
        torch_mocks.install()
    dist.init_process_group(backend, f"file://{path}", rank=int(rank), world_size=size)
    torch.manual_seed(0)
    globals()[check](init_device_mesh(DEVICE, (size,)))
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit
