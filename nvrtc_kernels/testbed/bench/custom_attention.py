"""Masks and scores from expressions, against compiled FlexAttention.

Its block masks are made beforehand, and ours are found within the time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

_BATCH, _HEADS, _LENGTH, _HEAD_DIM = SHAPE = 2, 16, 8192, 128
_CAP, _WIDTH, _DOCUMENTS = 50, 1024, 8


class Case(NamedTuple):
    name: str
    options: dict[str, Any]  # ours
    mask: Callable[..., Any]  # these two are FlexAttention's
    score: Any = None

    def compile_peer(self) -> Callable[..., Any]:
        blocks = create_block_mask(self.mask, _BATCH, None, _LENGTH, _LENGTH)
        compiled = torch.compile(flex_attention, dynamic=False)
        return partial(compiled, score_mod=self.score, block_mask=blocks)

    @property
    def flops(self) -> int:
        places = torch.arange(_LENGTH, device="cuda")
        visible = sum(int(self.mask(b, 0, places[:, None], places).sum()) for b in range(_BATCH))
        return 4 * _HEADS * _HEAD_DIM * visible


def expressions() -> Iterator[Row]:
    return map(_race, cases())


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    starts = torch.rand(_BATCH, _LENGTH, device="cuda") < _DOCUMENTS / _LENGTH
    doc = starts.cumsum(-1).int()
    yield Case(
        "causal, softcap",
        {"causal": True, "softcap": _CAP},
        lambda b, h, i, j: j <= i,
        lambda s, *_: _CAP * torch.tanh(s / _CAP),
    )
    yield Case(
        f"a window of {_WIDTH}, as a mask",
        {"mask": "0 <= i - j <= width", "inputs": {"width": _WIDTH}},
        lambda b, h, i, j: (j <= i) & (i - j <= _WIDTH),
    )
    yield Case(
        "causal within documents",
        {"mask": "(j <= i) & (doc[b, i] == doc[b, j])", "inputs": {"doc": doc}},
        lambda b, h, i, j: (j <= i) & (doc[b, i] == doc[b, j]),
    )


def _race(case: Case) -> Row:
    peer = case.compile_peer()

    def make_entrants() -> Entrants:
        *operands, out = normal(4, *SHAPE)
        peer(*operands)  # compiles
        return Entrants(
            lambda: attention(*operands, **case.options, out=out), lambda: peer(*operands), operands
        )

    return race(case.name, case.flops, make_entrants)
