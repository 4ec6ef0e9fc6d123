"""The least and the most that an operation on integers can give."""

from collections.abc import Sequence

Interval = tuple[int, int]

INT32_RANGE, INT64_RANGE = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)

_WIDEST_POWER = 64  # any base but 0, 1 and -1 has left int64 by then


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def interval_of(operation: str, operands: Sequence[Interval]) -> Interval:
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    size = max(-low, high)
    match operation:
        case "+":
            return low + other_low, high + other_high
        case "-":
            return low - other_high, high - other_low
        case "*":
            corners = [a * b for a in (low, high) for b in (other_low, other_high)]
            return min(corners), max(corners)
        case "//":
            return (min(low, 0), max(high, 0)) if other_low >= 0 else (-size, size)
        case "%":
            return min(other_low + 1, 0), max(other_high - 1, 0)
        case "**":
            most = size ** min(other_high, _WIDEST_POWER)
            return -most if low < 0 else 0, most
        case "<<" | ">>":
            counts = [min(max(n, 0), _WIDEST_POWER) for n in operands[-1]]
            ends = [x << n if operation == "<<" else x >> n for x in (low, high) for n in counts]
            return min(ends), max(ends)
        case "negate":
            return -high, -low
        case "abs":
            return 0, size
        case "relu":
            return 0, max(high, 0)
        case "~":
            return ~high, ~low
        case "&" | "|" | "^":
            bits = max(high, other_high, ~low, ~other_low).bit_length()
            return -(2**bits) if min(low, other_low) < 0 else 0, 2**bits - 1
    # The rest pick one of their operands.
    return min(each[0] for each in operands), max(each[1] for each in operands)
