"""What a benchmark reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    case: str
    seconds: float
    peer_seconds: float
    ratio: float  # the peer's time over ours, so more is better
    flops: float = 0
    correct: bool = True
