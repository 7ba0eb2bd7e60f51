"""Which stored value is white. Arrays, image files and data sets share these rules."""

import logging
from collections.abc import Mapping

import numpy as np

from fedseal.errors import FedsealError

log = logging.getLogger("fedseal")

Ranges = Mapping[str, np.ndarray]
"""For each named part of a data set, a row of (lowest value, highest value) for each image."""

_NEARLY_BLACK = 1 / 8
# Resampling pushes floats out of [0, 1]: most images by less than the first, a few by the second.
_USUAL_OVERSHOOT, _RARE_OVERSHOOT = 0.2, 0.5
_SATURATED = 8  # times white


def find_white(ranges: Ranges, given: float | None, any_depth: bool, advice: str = "") -> float:
    """One value for all the parts, so that a dark image stays dark.

    With `any_depth`, whole numbers may have more than 8 bits. `advice` ends a refusal.
    """
    rows = np.concatenate(list(ranges.values()))
    low, high = float(rows.min()), float(rows.max())
    found = f"Pixels of {' and '.join(list(ranges)[:3])} run from {low:.5g} to {high:.5g}"
    white = given if given and low > -_USUAL_OVERSHOOT * given else _implied_white(rows, any_depth)
    if white is None:
        remedy = (
            "Store them from 0 up, and normalise with data.mean and data.std."
            if low < 0
            else "Store them in [0, 1] or [0, 255], or set data.pixel_max to the value of white."
        )
        raise FedsealError(f"{found}. {remedy} {advice}".rstrip())
    for name, part in ranges.items():
        if given:
            _require_unsaturated(name, part[:, 1], white)
        else:
            _require_visible(name, part[:, 1], white, high, advice)
    if max(-low, high - white) > white / 255:
        log.warning("%s. They are clipped to [0, %g].", found, white)
    return white


def white_of_bytes(highest: Mapping[str, int]) -> int:
    """What to divide bytes by, given the highest byte of each named part that has any.

    Bytes are pixels, unless all of them are 0 or 1. Small counts are neither, and are refused.
    """
    top = max(highest.values(), default=0)
    if top <= 1:
        return 1
    for name, own in highest.items():
        if own == 1 or (own == top and top < _NEARLY_BLACK * 255):
            raise FedsealError(
                f"{name} has bytes that reach only {own}, and would be nearly black once all "
                "bytes are divided by 255. Give floats, on the scale that the model should get."
            )
    return 255


def _implied_white(rows: np.ndarray, any_depth: bool) -> float | None:
    high, depths = rows.max().item(), [1, 8]
    if rows.dtype.kind == "f":
        beyond = np.maximum(-rows[:, 0], rows[:, 1] - 1)
        if np.median(beyond) < _USUAL_OVERSHOOT and beyond.max() < _RARE_OVERSHOOT:
            return 1
    elif any_depth:
        depths += [10, 12, 14, 16, high.bit_length()]
    whites = (2**bits - 1 for bits in depths if rows.min() >= 0)
    return next((white for white in whites if high <= white), None)


def _require_unsaturated(name: str, peaks: np.ndarray, white: float) -> None:
    if (usual := float(np.median(peaks))) > _SATURATED * white:
        raise FedsealError(
            f"Most examples of {name} reach about {usual:.5g}, and data.pixel_max = {white:g} "
            "would clip nearly all of their values. Store all on one scale, or raise it."
        )


def _require_visible(name: str, peaks: np.ndarray, white: float, high: float, advice: str) -> None:
    lit = peaks[peaks > 0]
    if len(lit) and (usual := float(np.median(lit))) < _NEARLY_BLACK * white:
        raise FedsealError(
            f"Most images of {name} would load nearly black: their brightest pixel is about "
            f"{usual:.5g}, and the highest value found is {high:.5g}, so white is taken as "
            f"{white}. Store all images on one scale, or set data.pixel_max to the value of "
            f"white. {advice}".rstrip()
        )
