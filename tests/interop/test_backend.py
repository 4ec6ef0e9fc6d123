"""The back end from end to end, with Inductor's own code beside our kernels."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

import nvrtc_kernels as nk
from nvrtc_kernels.interop.torch.autograd import Differentiable
from nvrtc_kernels.interop.torch.backend import backend
from nvrtc_kernels.plans.dispatch import forget_all_forms
from tests.support.compiling import assert_as_near_as_eager, logged, results_and_gradients

pytestmark = pytest.mark.hopper


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up = torch.nn.Linear(64, 192), torch.nn.Linear(64, 128)
        self.down = torch.nn.Linear(128, 64)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 1, 64)).permute(2, 0, 3, 1, 4)
        o = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + o.transpose(1, 2).flatten(2)

    def mix(self, x):
        return x + self.down(F.silu(self.up(x)))

    def forward(self, x):
        return self.mix(self.attend(x))


def assert_trains_like_eager(function, compiled, block, x, context=torch.enable_grad):
    """Both take the block and x."""

    def run(function, block, x):
        with context():
            return results_and_gradients(
                lambda: function(block, x.clone()), list(block.parameters())
            )

    exact = run(function, copy.deepcopy(block).double(), x.double())
    assert_as_near_as_eager(run(compiled, block, x), run(function, block, x), exact)


@pytest.fixture
def block(device):
    return Block().to(device, torch.bfloat16)


def test_the_entry_point_names_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["nvrtc_kernels"]
    assert EntryPoint("nvrtc_kernels", value, "torch_dynamo_backends").load() is backend


def test_dynamic_shapes_compile_once(block, normal):
    compiled = torch.compile(Block.forward, backend=backend, dynamic=True, fullgraph=True)
    with logged() as log:
        for shape in ((2, 640), (3, 1000), (5, 24)):
            assert_trains_like_eager(Block.forward, compiled, block, normal(*shape, 64))
    assert (len(log.lines), log.left) == (2, [])
    assert {"attention", "attention_backward"} < set(log.ours)


def test_autocast(block, normal, device):
    def function(block, x):
        with torch.autocast(device, torch.bfloat16):
            return block(x)

    with logged() as log:
        x = normal(2, 640, 64).float()
        assert_trains_like_eager(
            function, torch.compile(function, backend=backend), block.float(), x
        )
    assert not log.left
    assert "attention" in log.ours


def test_graph_breaks_checkpoints_conditions_and_updates_in_place(block, normal):
    def function(block, x):
        y = checkpoint(block.attend, x.mul_(0.5), use_reentrant=False)
        torch._dynamo.graph_break()
        z = block.up(y)
        z += 1
        kept = x.detach().clone()
        torch._dynamo.graph_break()
        kept.copy_(kept + block.down(z).detach())
        return kept, z.exp(), block.up(y) > 100

    with logged() as log:
        compiled = torch.compile(function, backend=backend)
        assert_trains_like_eager(function, compiled, block, normal(2, 640, 64))
    assert not log.left
    assert "attention_backward" in log.ours


def test_inductors_caches_serve_a_second_compile(block, normal):
    x = normal(2, 640, 64)
    counters.clear()
    with fresh_cache(), logged(caches=True) as log, torch.no_grad():
        first = torch.compile(block, backend=backend)(x)
        torch.compiler.reset()
        assert torch.equal(torch.compile(block, backend=backend)(x), first)
        assert len(log.lines) == counters["aot_autograd"]["autograd_cache_hit"] == 1

        # Inductor's own entry for the same graph is another.
        hits = counters["inductor"]["fxgraph_cache_hit"]
        for each in ("inductor", backend):
            torch.compile(block.mix, backend=each)(x)
        assert (len(log.lines), counters["inductor"]["fxgraph_cache_hit"]) == (2, hits)


def test_a_warm_step_takes_only_shortcuts(on_gpu, block, normal, monkeypatch):
    compiled = torch.compile(Block.forward, backend=backend)
    with logged():
        for _ in range(3):
            assert_trains_like_eager(Block.forward, compiled, block, normal(2, 640, 64))
    monkeypatch.delattr(Differentiable, "skipping_dispatcher")
    assert_trains_like_eager(Block.forward, compiled, block, normal(2, 640, 64))


def test_reduce_overhead_replays_graphs(on_gpu, block, normal):
    compiled = torch.compile(Block.forward, backend=backend, mode="reduce-overhead")
    counters.clear()
    with logged() as log:
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_trains_like_eager(Block.forward, compiled, block, normal(2, 640, 64))
    assert any("sum_m" in each for each in log.ours)
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_its_kernels_are_built_with_the_graph_and_recorded(
    on_gpu, block, normal, tmp_path, monkeypatch
):
    manifest, x = tmp_path / "kernels.toml", normal(2, 640, 64)
    monkeypatch.setenv("NVRTC_KERNELS_RECORD", str(manifest))
    forget_all_forms()
    with logged():
        torch.compile(block, backend=backend)(x).sum().backward()
    recorded = tomllib.loads(manifest.read_text())
    assert {"gemm", "attention", "attention_backward"} < recorded.keys()
    (fused,) = (
        each
        for each in recorded["gemm"]
        if "sum_m" in each.get("epilogue", "") and "sigmoid" in each["epilogue"]
    )
    assert nk.check(nk.GemmSpec(**fused | {"m": 300}))
