"""The limits of a challenge."""

import pytest

from fedseal import FedsealError
from fedseal.watermarks.challenge import Challenge


@pytest.mark.parametrize(("shape", "cells"), [((3, 1024, 1024), 8), ((1 << 16, 1, 1), 256)])
def test_a_challenge_past_the_limit_gives_our_own_error(shape, cells):
    with pytest.raises(FedsealError, match=r"past the limit.*smaller images"):
        Challenge(secret=bytes(32), shape=shape, classes=10, count=64, cells=cells)
