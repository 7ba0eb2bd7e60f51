"""A column's categories, on whose spellings all the files must agree."""

import logging
import math
import re
from collections import defaultdict
from difflib import SequenceMatcher
from itertools import product

import numpy as np

from fedseal.data.tables.cells import any_number_in, is_blank, is_code, loosely
from fedseal.data.tables.encoding import CategoryColumn
from fedseal.errors import FedsealError
from fedseal.simulation.data.tables.kinds import Column
from fedseal.simulation.data.tree import natural
from fedseal.wording import some_of

log = logging.getLogger("fedseal")

_MOST_CATEGORIES, _COMPARED_FILES = 100, 20
_NO_CHANCE, _COMMON = 4, 0.1
"""A category is absent by more than chance if so many rows were due. It is common at this share."""


def fit_categories(column: Column, is_declared: bool, is_label: bool) -> CategoryColumn:
    """With `is_declared`, the user has said that the cells are categories as they are written."""
    spellings = _spellings(column, is_declared)
    counts = {name: int(column.counts[texts].sum()) for name, texts in spellings.items()}
    kept = list(counts)
    if not is_label:
        # A category of one row teaches nothing, and may be somebody's name.
        repeated = [name for name in counts if counts[name] > 1]
        kept = sorted(repeated, key=lambda name: (-counts[name], _order(name)))[:_MOST_CATEGORIES]
    if rare := [repr(name[:30]) for name in sorted(counts.keys() - kept)]:
        log.warning("In %r, rare values count as missing: %s.", column.name, some_of(rare))
    fitted = CategoryColumn(
        name=column.name, categories=tuple(sorted(kept, key=_order)), has_others=bool(rare)
    )
    if not is_declared:
        _require_agreement(column, fitted, is_label)
        if is_label:
            _refuse_typing_errors(column, counts)
    return fitted


def _order(name: str) -> tuple[float, list[str], str]:
    number = any_number_in(name)
    return math.inf if math.isnan(number) else number, natural(loosely(name)), name


def _spellings(column: Column, is_declared: bool) -> dict[str, list[str]]:
    """Each category under its commonest spelling, with all of its spellings."""
    groups = defaultdict(list)
    for text in sorted(column.counts.index, key=lambda text: (-column.counts[text], text)):
        if text and (is_declared or not is_blank(text)):
            groups[text if is_declared and is_code(text) else loosely(text)].append(text)
    spellings: dict[str, list[str]] = {}
    for key, texts in groups.items():
        if not math.isnan(any_number_in(texts[0])):
            if is_declared and _one_file_has_two(column, texts):  # the diagnoses 250.1 and 250.10
                spellings |= {text: [text] for text in texts}
            else:
                spellings[key] = texts
            continue
        if _one_file_has_two(column, list(filter(is_code, texts))):
            raise FedsealError(
                f"{column.place_of(texts[1])}, and other rows have {texts[0]!r}. Spell them alike, "
                "or list the column in data.categories if they are different categories."
            )
        if len(texts) > 1:
            log.info("In %r, these are one: %s.", column.name, some_of(list(map(repr, texts))))
        spellings[texts[0]] = texts
    return spellings


def _one_file_has_two(column: Column, texts: list[str]) -> bool:
    files = (set(texts).intersection(sheet.cells[column.key]) for sheet in column.sheets)
    return len(texts) > 1 and any(len(found) > 1 for found in files)


def _require_agreement(column: Column, fitted: CategoryColumn, is_label: bool) -> None:
    """Refuses two files that each have a category in place of the other's, as M for male."""
    sheets, names = column.sheets, fitted.categories
    places = (fitted.positions(sheet) + 1 for sheet in sheets)
    counts = np.stack([np.bincount(own, minlength=fitted.width + 1)[1:] for own in places])
    held, sizes = counts > 0, counts.sum(1)
    if not is_label and held.sum(1).max() <= 1:  # the column names the file's own site
        return
    shares, held_together = counts / sizes.clip(min=1)[:, None], held.T @ held

    def only_in(one: int, other: int) -> np.ndarray:
        due = shares[one] * min(sizes[one], sizes[other])
        return np.flatnonzero(~held[other] & (due >= _NO_CHANCE))

    for one, other in product(np.argsort(-sizes)[:_COMPARED_FILES], range(len(sheets))):
        for own, theirs in product(only_in(one, other), only_in(other, one)):
            is_common = min(shares[one, own], shares[other, theirs]) >= _COMMON
            is_suspect = is_common or _likeness(names[own], names[theirs]) >= 0.8
            if is_suspect and not held_together[own, theirs]:
                ours, others = (
                    some_of([repr(names[at]) for at in only_in(a, b)])
                    for a, b in ((one, other), (other, one))
                )
                raise FedsealError(
                    f"In the column {column.name!r}, {sheets[one].name} has {ours} where "
                    f"{sheets[other].name} has {others}. Spell the same categories alike, or list "
                    "the column in data.categories if these are different ones."
                )


def _refuse_typing_errors(column: Column, counts: dict[str, int]) -> None:
    common = [name for name, count in counts.items() if count >= 10]
    for rare, usual in product((name for name, count in counts.items() if count <= 2), common):
        if _likeness(rare, usual) >= 0.65:
            raise FedsealError(
                f"{column.place_of(rare)}. Did you mean {usual!r}? If it is a class of its own, "
                "list the column in data.categories."
            )


def _likeness(first: str, second: str) -> float:
    """From 0 to 1. Names with other numbers in them, as grade 1 and grade 2, are not alike."""
    if re.findall(r"\d+", first) != re.findall(r"\d+", second) or re.match(r"-?\d+$", first):
        return 0.0
    shorter, longer = sorted(map(loosely, (first, second)), key=len)
    return 1.0 if longer.startswith(shorter) else SequenceMatcher(None, shorter, longer).ratio()
