"""A column's mean and deviation, in a unit on which all the files must agree."""

import numpy as np

from fedseal.data.tables.encoding import NumberColumn
from fedseal.errors import FedsealError
from fedseal.simulation.data.tables.kinds import Column

_OTHER_UNIT, _MOST_CODES = 8, 10


def fit_numbers(column: Column, trains: list[np.ndarray], keep_uneven: bool) -> NumberColumn:
    """`trains` says which rows of each sheet are for training. Only they give the scale."""
    parts = [sheet.numbers(column.key) for sheet in column.sheets]
    if not keep_uneven:
        _require_one_unit(column, parts)
        _require_one_coding(column, parts)
    values = np.concatenate(parts)
    known = values[np.concatenate(trains) & ~np.isnan(values)]
    varies = len(known) and known.min() < known.max()
    deviation = _rounded(known.std()) if varies else 0.0
    return NumberColumn(
        name=column.name,
        mean=_rounded(known.mean()) if len(known) else 0.0,
        deviation=deviation or 1.0,
        marks_missing=bool(np.isnan(values).any()),
    )


def _rounded(value: float) -> float:
    """So that a run resumes on a machine that adds in another order."""
    return float(f"{value:.10g}")


def _require_one_coding(column: Column, parts: list[np.ndarray]) -> None:
    """Refuses codes that one file counts from 0 and another from 1, as with 0/1 and 1/2 for sex."""
    coded: dict[tuple[float, ...], str] = {}
    for sheet, part in zip(column.sheets, parts):
        codes, counts = np.unique(part[~np.isnan(part)], return_counts=True)
        if 2 <= len(codes) <= _MOST_CODES and min(counts[0], counts[-1]) >= 5:
            coded[tuple(codes.tolist())] = sheet.name
    for count in range(2, _MOST_CODES + 1):
        from_zero, from_one = (coded.get(tuple(range(start, start + count))) for start in (0, 1))
        if from_zero and from_one and not any(0 in part and count in part for part in parts):
            raise FedsealError(
                f"The column {column.name!r} runs from 0 to {count - 1} in {from_zero}, and from 1 "
                f"to {count} in {from_one}. Code it alike, or set data.uneven_scales = 'keep' if "
                "the same numbers mean the same."
            )


def _require_one_unit(column: Column, parts: list[np.ndarray]) -> None:
    """Refuses metres beside centimetres: usual sizes far apart, with no overlap between them."""
    spans = {}
    for sheet, part in zip(column.sheets, parts):
        sizes = abs(part[abs(part) > 0])
        if len(sizes) >= 5 and len(np.unique(sizes)) > 2:
            spans[sheet.name] = np.quantile(sizes, [0.25, 0.5, 0.75])
    if not spans:
        return
    low, high = (pick(spans, key=lambda name: spans[name][1]) for pick in (min, max))
    if spans[high][1] > _OTHER_UNIT * spans[low][1] and spans[high][0] > 2 * spans[low][2]:
        raise FedsealError(
            f"The column {column.name!r} is usually near {spans[high][1]:.4g} in {high}, and near "
            f"{spans[low][1]:.4g} in {low}. Give it in one unit, or set data.uneven_scales = "
            "'keep' if it really differs so much."
        )
