"""Eight threads, each on its own stream, make 100,000 calls of mixed operators."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import nvrtc_kernels as nk

THREADS, CALLS = 8, 100_000


def make_calls(torch):
    """Each takes `out`, and comes with what it should give and how far from that it may be."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def integers(*shape):
        return torch.randint(-1, 2, shape, device="cuda").half()

    def gemm(a, b, **options):
        return lambda out: nk.gemm(a, b, out=out, **options), a.double() @ b.double(), 0

    a, b, bias, experts = (
        integers(200, 256),
        integers(256, 192),
        integers(192),
        integers(2, 256, 64),
    )
    fused = {"epilogue": "relu(acc + bias)", "inputs": {"bias": bias}}
    narrow = [nk.Scaled(x.to(torch.float8_e4m3fn), torch.ones((), device="cuda")) for x in (a, a)]
    offsets = torch.tensor([70, 200], device="cuda").int()
    grouped = torch.cat(
        [a[:70].double() @ experts[0].double(), a[70:].double() @ experts[1].double()]
    )
    q, k, v = torch.randn(3, 2, 2, 1024, 64, device="cuda").half()
    wide, doc = [x.double() for x in (q, k, v)], torch.arange(1024, device="cuda").int() // 300
    masked = {"mask": "doc[i] == doc[j]", "inputs": {"doc": doc}}
    return [
        gemm(a, b),
        gemm(a[:, 1:], b[1:]),  # copied first
        gemm(integers(16, 8192), integers(128, 8192).T),  # split along K
        (lambda out: nk.gemm(a, b, out=out, **fused), (a.double() @ b.double() + bias).relu(), 0),
        (lambda out: nk.gemm(narrow[0], narrow[1].mT, out=out), a.double() @ a.double().T, 0),
        (lambda out: nk.grouped_gemm(a, experts, offsets, out=out), grouped, 0),
        (
            lambda out: nk.attention(q, k, v, causal=True, out=out),
            attend(*wide, is_causal=True),
            2**-8,
        ),
        (lambda out: nk.attention(q[:, :, :1], k, v, out=out), attend(*wide)[:, :, :1], 2**-10),
        (
            lambda out: nk.attention(q, k, v, out=out, **masked),
            attend(*wide, doc[:, None] == doc),
            2**-9,
        ),
    ]


class Caller:
    """Every later result must have the bits of the first, which is checked against float64."""

    def __init__(self, torch):
        self.torch, self.stream, self.calls = torch, torch.cuda.Stream(), []
        with torch.cuda.stream(self.stream):
            self.wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for call, expected, tolerance in make_calls(torch):
                first = call(torch.empty(expected.shape, dtype=torch.float16, device="cuda"))
                assert (first - expected).abs().max() <= tolerance
                self.calls.append((call, first, torch.empty_like(first)))

    def run(self, count):
        with self.torch.cuda.stream(self.stream):
            for call, first, out in islice(cycle(self.calls), count):
                self.wrong += (call(out.fill_(float("nan"))) != first).sum()
            return self.wrong.item()


def test_all_are_right_and_memory_stays_flat(torch):
    torch.manual_seed(0)
    callers = [Caller(torch) for _ in range(THREADS)]

    def held_after(calls):
        assert list(pool.map(Caller.run, callers, [calls // THREADS] * THREADS)) == [0] * THREADS
        torch.cuda.synchronize()
        gc.collect()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        on_device = torch.cuda.memory_allocated()
        return resident_pages * os.sysconf("SC_PAGE_SIZE"), on_device

    with ThreadPoolExecutor(THREADS) as pool:
        before, stats, after = held_after(CALLS // 10), nk.stats(), held_after(CALLS)
    assert after[0] - before[0] < 20 * CALLS  # less than the smallest object for each call
    assert after[1] == before[1]
    assert nk.stats() == stats
