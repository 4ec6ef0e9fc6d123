"""The host's copy of dropout's mask. tests/gpu holds the kernels to it, bit for bit."""

import numpy as np
import pytest

from nvrtc_kernels.ops.attention.host_dropout import kept, philox

I, J = np.indices((1024, 1024))  # noqa: E741


@pytest.mark.parametrize(
    ("rounds", "given", "wanted"),
    [
        (7, (0, 0, 0), (0x257A3673, 0xCD26BE2A)),
        (7, (0x243F6A88, 0x85A308D3, 0x13198A2E), (0xBEDBBE6B, 0xE4C770B3)),
        (10, (2**32 - 1,) * 3, (0x2C3F628B, 0xAB4FD7AD)),
    ],
)
def test_philox_gives_the_known_answers_of_random123(rounds, given, wanted):
    assert philox(*given, rounds) == wanted


@pytest.mark.parametrize("share", [0, 2**-12, 0.1, 0.5, 0.999])
def test_the_share_that_is_dropped(share):
    dropped = 1 - kept(5, share, 0, 0, I, J).mean()
    assert abs(dropped - share) <= 4 * np.sqrt(share * (1 - share) / I.size) + 2**-17


@pytest.mark.parametrize(
    "other",
    [
        {"seed": 2},
        {"seed": 1 + 2**32},
        {"seed": (1, 1)},
        {"seed": (1, 2**32)},
        {"b": 1},
        {"h": 1},
        {"b": 2**16, "h": 2**16},  # far past 2^32 scores
        *({name: x + by} for name, x in (("i", I), ("j", J)) for by in (1, 8, 16, 2**16, 2**27)),
    ],
    ids=lambda other: ",".join(other),
)
def test_no_pattern_repeats(other):
    place = {"seed": 1, "share": 0.5, "b": 0, "h": 0, "i": I, "j": J}
    assert abs((kept(**place) == kept(**place | other)).mean() - 0.5) < 4 * 0.5 / np.sqrt(
        I.size / 2
    )
