"""Masks and scores from expressions, against compiled FlexAttention and FlashAttention-4.

FlexAttention's block masks are made beforehand, and ours are found within the time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.testbed.bench.attention import bind_flash_varlen, flash_attention, tensors
from nvrtc_kernels.testbed.bench.race import Entrants, race
from nvrtc_kernels.testbed.bench.results import Row

_BATCH, _HEADS, _LENGTH, _HEAD_DIM = 2, 16, 8192, 128
SHAPE = _BATCH, _HEADS, _HEADS, _LENGTH, _HEAD_DIM
_CAP, _WIDTH, _DOCUMENTS = 50, 1024, 8


class Case(NamedTuple):
    name: str
    options: dict[str, Any]  # ours
    mask: Callable[..., Any]  # these two are FlexAttention's
    score: Any = None
    flash_options: dict[str, Any] | None = None  # unless it needs packed sequences

    def flex_peer(self) -> Callable[..., Any]:
        blocks = create_block_mask(self.mask, _BATCH, None, _LENGTH, _LENGTH)
        compiled = torch.compile(flex_attention, dynamic=False)
        return partial(compiled, score_mod=self.score, block_mask=blocks)

    def flash_peer(self) -> Callable[..., Any]:
        if self.flash_options:
            return partial(flash_attention, causal=True, **self.flash_options)
        return _packed_peer(self.options["inputs"]["doc"])

    @property
    def flops(self) -> int:
        places = torch.arange(_LENGTH, device="cuda")
        visible = sum(int(self.mask(b, 0, places[:, None], places).sum()) for b in range(_BATCH))
        return 4 * _HEADS * _HEAD_DIM * visible


def expressions() -> Iterator[Row]:
    return (_race(case, case.flex_peer()) for case in cases())


def against_flash_attention() -> Iterator[Row]:
    """It has an option for each of these, and takes documents as packed sequences."""
    return (_race(case, case.flash_peer(), heads_are_inner=True) for case in cases())


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    starts = torch.rand(_BATCH, _LENGTH, device="cuda") < _DOCUMENTS / _LENGTH
    doc = starts.cumsum(-1).int()
    yield Case(
        "causal, softcap",
        {"causal": True, "softcap": _CAP},
        lambda b, h, i, j: j <= i,
        lambda s, *_: _CAP * torch.tanh(s / _CAP),
        flash_options={"softcap": float(_CAP)},
    )
    yield Case(
        f"a window of {_WIDTH}, as a mask",
        {"mask": "0 <= i - j <= width", "inputs": {"width": _WIDTH}},
        lambda b, h, i, j: (j <= i) & (i - j <= _WIDTH),
        flash_options={"window_size": (_WIDTH, 0)},
    )
    yield Case(
        "causal within documents",
        {"mask": "(j <= i) & (doc[b, i] == doc[b, j])", "inputs": {"doc": doc}},
        lambda b, h, i, j: (j <= i) & (doc[b, i] == doc[b, j]),
    )


def _packed_peer(doc: Any) -> Callable[..., Any]:
    lengths = torch.cat([each.unique_consecutive(return_counts=True)[1] for each in doc])
    packed = bind_flash_varlen(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int())

    def attend(*operands: Any) -> Any:
        o = packed(*(x.transpose(1, 2).flatten(0, 1) for x in operands))
        return o.unflatten(0, doc.shape).transpose(1, 2)

    return attend


def _race(case: Case, peer: Callable[..., Any], heads_are_inner: bool = False) -> Row:
    def make_entrants() -> Entrants:
        out, *operands = tensors(SHAPE, heads_are_inner)
        peer(*operands)  # compiles
        return Entrants(
            lambda: attention(*operands, **case.options, out=out), lambda: peer(*operands), operands
        )

    return race(case.name, case.flops, make_entrants)
