"""What the portable kernels assume of each GPU."""

from typing import NamedTuple

_MOST_DEFAULT_STAGES = 6
_MOST_DEFAULT_BYTES = 160 * 1024  # a longer pipeline only takes from L1, and longer to start


class _Rates(NamedTuple):
    """What one SM does in a microsecond, as estimated from datasheets."""

    mma_bytes: float
    fp32_multiply_adds: float
    fp64_multiply_adds: float
    shared_bytes: float


# By compute capability: an A100, RTX 3090, Jetson AGX Orin, RTX 4090, H100, B200 and RTX 5090.
RATES = {
    80: _Rates(2.9e6, 9.0e4, 9.0e4, 1.8e5),
    86: _Rates(8.7e5, 2.2e5, 3.4e3, 2.2e5),
    87: _Rates(2.7e6, 1.7e5, 2.6e3, 1.7e5),
    89: _Rates(1.3e6, 3.2e5, 5.0e3, 3.2e5),
    90: _Rates(4.6e6, 2.2e5, 1.1e5, 2.3e5),
    100: _Rates(4.6e6, 2.4e5, 1.2e5, 2.4e5),
    120: _Rates(1.2e6, 3.1e5, 4.8e3, 3.1e5),
}


def enough_stages(stage_bytes: int) -> int:
    return min(_MOST_DEFAULT_STAGES, _MOST_DEFAULT_BYTES // stage_bytes)
