"""Finding a recipient's number from bits of which a few may be wrong."""

from collections.abc import Sequence

from fedseal.parcels.protocol import H, Point, add, number_of, subtract, times

DOUBTFUL_BITS = 28
"""Every setting of this many bits is tried, which takes 2 * 2 ** 14 additions of points."""


def recover_number(odds: Sequence[float], number_point: Point) -> int | None:
    """The number whose multiple of H is the point, or None if it is too far from what was read.

    `odds` holds the logarithm of the odds that each bit is 1. The search meets in the middle: one
    table flips half of the doubtful bits in the guess, and the other takes the rest off the point.
    The least sure come first, so that a nearly right guess costs little.
    """
    guess = number_of([int(odd > 0) for odd in odds])
    tables = {times(guess, H): 0}, {number_point: 0}
    doubtful = iter(sorted(range(len(odds)), key=lambda block: abs(odds[block]))[:DOUBTFUL_BITS])
    side = 0
    while not (met := tables[0].keys() & tables[1].keys()):
        if (block := next(doubtful, None)) is None:
            return None
        step = times(-(1 << block) if odds[block] > 0 else 1 << block, H)
        move, table = (add, subtract)[side], tables[side]
        table |= {move(point, step): flips | 1 << block for point, flips in table.items()}
        side = 1 - side
    point = met.pop()
    return guess ^ tables[0][point] ^ tables[1][point]
