"""Decoding against cuDNN and FlashInfer, and what batch invariance costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.testbed.bench.race import Call, Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Step:
    """One decoding step of one layer."""

    batch: int
    keys: int
    page_size: int | None = None
    queries: int = 1
    shortest: int | None = None
    room: int | None = None  # for keys, in each row of the page table
    dtype: Any = torch.bfloat16
    heads: int = 32
    is_latent: bool = False

    def __str__(self) -> str:
        features = {
            f"{self.heads} latent heads": self.is_latent,
            f"{self.queries} queries": self.queries > 1,
            f"lengths from {self.shortest}": self.shortest,
            f"pages of {self.page_size}": self.page_size,
            f"room for {self.room}": self.room,
            "e4m3": self.dtype is _FP8,
        }
        return ", ".join([f"{self.batch} x {self.keys} keys", *filter(features.get, features)])

    @property
    def head_sizes(self) -> tuple[int, int]:
        return (576, 512) if self.is_latent else (128, 128)

    @cached_property
    def lengths(self) -> Any:
        least, rng = self.shortest or self.keys, np.random.default_rng(0)
        return torch.tensor(rng.integers(least, self.keys + 1, self.batch), device="cuda").int()

    @cached_property
    def options(self) -> dict[str, Any]:
        """Neither side is given lengths that it has no need of."""
        options = {"seq_len_kv": self.lengths} if self.page_size or self.shortest else {}
        if self.page_size:
            pages = ceil_div(self.keys, self.page_size)
            table = torch.randperm(self.batch * pages, device="cuda").int().view(self.batch, -1)
            unused = (self.room or self.keys) // self.page_size - pages
            options["page_table"] = torch.nn.functional.pad(table, (0, max(unused, 0)))
        is_causal = self.is_latent and self.queries > 1
        return options | ({"causal": True, "align": "bottom_right"} if is_causal else {})

    def operands(self) -> tuple[Any, Any, Any]:
        """Pools lie as (pages, page size, heads, head size)."""
        (head_dim, width), heads_kv = self.head_sizes, 1 if self.is_latent else self.heads // 4

        def cache() -> Any:
            if not self.page_size:
                return normal(self.batch, heads_kv, self.keys, head_dim).to(self.dtype)
            pages = self.batch * ceil_div(self.keys, self.page_size)
            return normal(pages, self.page_size, heads_kv, head_dim).to(self.dtype).transpose(1, 2)

        q, k = normal(self.batch, self.queries, self.heads, head_dim).transpose(1, 2), cache()
        return q, k, k[..., :width] if self.is_latent else cache()

    def dense(self, x: Any) -> Any:
        """K or V in bf16, without pages."""
        x = x.to(torch.bfloat16)
        if self.page_size:
            pages = self.options["page_table"][:, : ceil_div(self.keys, self.page_size)]
            x = x[pages].transpose(1, 2).flatten(2, 3)[:, :, : self.keys]
        return x.contiguous()

    def race(self, peer: Callable[[Any, Any, Any], Call], **options: Any) -> Row:
        def make_entrants() -> Entrants:
            q, k, v = self.operands()
            out = q.new_empty(*q.shape[:3], v.shape[3])
            ours = partial(attention, q, k, v, **self.options, **options, out=out)
            return Entrants(ours, peer(q, k, v), [k] if self.is_latent else [k, v])

        scores = self.heads * self.queries * int(self.lengths.sum())
        return race(str(self), 2 * scores * sum(self.head_sizes), make_entrants)


LONG = [Step(*sizes, page) for page in (None, 16) for sizes in ((32, 8192), (1, 65_536))]
FP8 = [replace(step, dtype=_FP8) for step in LONG]
SHORT = [Step(*sizes) for sizes in product((1, 4, 16), (256, 1024, 4096))]
LATENT = [Step(128, 4096, 64, heads=heads, is_latent=True) for heads in (16, 128)]
OTHER = [
    Step(32, 8192, 16, shortest=128),
    Step(8, 2048, 16),
    Step(4, 1024, 16, room=131_072),
    Step(8, 8192, 16, queries=16),
    Step(32, 8192, 1),
    Step(32, 8192, 480),
]
OTHER_LATENT = [replace(LATENT[0], queries=n) for n in (2, 8)] + [replace(LATENT[1], batch=16)]


def long() -> Iterator[Row]:
    return map(race_cudnn, LONG)


def fp8() -> Iterator[Row]:
    return map(race_cudnn, FP8)


def short() -> Iterator[Row]:
    return map(race_cudnn, SHORT)


def other() -> Iterator[Row]:
    return map(race_cudnn, OTHER)


def latent() -> Iterator[Row]:
    return map(race_flashinfer, LATENT)


def against_flashinfer() -> Iterator[Row]:
    paged = [replace(step, page_size=16) for step in (*LONG[:2], *FP8[:2], *SHORT)]
    return map(race_flashinfer, paged + OTHER_LATENT)


def latent_in_fp8() -> Iterator[Row]:
    for step in (replace(each, dtype=_FP8) for each in LATENT):
        yield step.race(partial(_ours_in_bf16, step))


def invariant() -> Iterator[Row]:
    steps = [LONG[2], FP8[2], OTHER[0], *SHORT[6:], Step(128, 2048, 16), *LATENT]
    steps += [Step(16, 4096, 16, shortest=128), *(replace(step, batch=16) for step in LATENT)]
    for step in steps:
        yield step.race(partial(partial, attention, **step.options), batch_invariant=True)


def race_cudnn(step: Step) -> Row:
    from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_attention

    lengths = step.lengths
    padding = {"seq_len_kv": lengths, "seq_len_q": torch.full_like(lengths, step.queries)}
    options = padding if step.shortest else {}
    return step.race(
        lambda q, k, v: cudnn_attention(q.contiguous(), step.dense(k), step.dense(v), **options)
    )


def race_flashinfer(step: Step) -> Row:
    from nvrtc_kernels.testbed.bench.flashinfer_peer import plan_decoding, plan_latent

    (q, k, v), table = step.operands(), step.options["page_table"]
    scale = step.head_sizes[0] ** -0.5
    run = plan_latent(q, v, table, scale) if step.is_latent else plan_decoding(q, k, table)
    return step.race(partial(partial, run))


def _ours_in_bf16(step: Step, q: Any, k: Any, v: Any) -> Call:
    wide = k.to(q.dtype)
    return partial(attention, q, wide, wide[..., : v.shape[3]], **step.options)
