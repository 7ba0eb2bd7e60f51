"""Whether a column holds numbers, categories, or nothing that a model should learn from."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np
import pandas as pd

from fedseal.data.tables.cells import (
    any_number_in,
    is_blank,
    is_blank_among_numbers,
    is_code,
    loosely,
)
from fedseal.data.tables.sheet import Sheet
from fedseal.errors import FedsealError

_FEW_VALUES, _MOST_CLASSES, _MOST_CLASS_CODES = 10, 20, 100
_DAY_OF_2000, _DAY_OF_2040 = 36_526, 51_136
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[ -][^\W\d]{3,9}\.?[ -]\d{2,4}"
    r"|[^\W\d]{3,9} \d\d?, \d{4})([ T].*)?|\d\d?:\d\d(:\d\d)?( ?[APap][Mm])?"
)
_NUMBER_WITH_A_UNIT = re.compile(r"([^\w\s]{1,2} ?|[A-Z]{3} )?-?\d[\d.,' ]*[^\d]{0,10}")
_NAME_OF_AN_ID = re.compile(r"^(id|unnamed)\b|\b(id|uuid|guid|mrn|ssn)$|^(index|patientid|userid)$")
_NAME_OF_A_SERIAL = re.compile(r"\b(no|nr|num|number|key|code)$|id$")
_NAME_OF_A_DATE = re.compile(r"^date\b|\b(date|timestamp)$")


class Kind(Enum):
    """What a column is used as. The values of those that are left out say why."""

    NUMBERS = "numbers"
    CATEGORIES = "categories"
    IGNORED = "in data.ignore"
    CONSTANT = "one value or none"
    IDENTIFIER = "identifiers or free text"
    DATE = "dates"


@dataclass(frozen=True)
class Column:
    """One column, in all the files that have it."""

    key: str
    sheets: list[Sheet]

    @property
    def name(self) -> str:
        return self.sheets[0].titles[self.key]

    @cached_property
    def counts(self) -> pd.Series:
        """How many cells have each text."""
        return pd.concat([sheet.cells[self.key] for sheet in self.sheets]).value_counts(sort=False)

    def counts_of(self, is_chosen: Callable[[str], object]) -> pd.Series:
        return self.counts[[bool(is_chosen(text)) for text in self.counts.index]]

    @cached_property
    def _as_numbers(self) -> np.ndarray:
        return np.array([any_number_in(text) for text in self.counts.index])

    @property
    def numbers(self) -> np.ndarray:
        """The distinct ones."""
        return np.unique(self._as_numbers[~np.isnan(self._as_numbers)])

    def words(self, is_missing: Callable[[str], bool]) -> pd.Series:
        """How many cells have each text that is no number."""
        words = self.counts[np.isnan(self._as_numbers)]
        return words[[not is_missing(text) for text in words.index]]

    def place_of(self, text: str) -> str:
        sheet = next(sheet for sheet in self.sheets if (sheet.cells[self.key] == text).any())
        return sheet.place_of(self.key, text)


def kind_of_input(column: Column) -> Kind:
    present = column.counts_of(lambda text: not is_blank(text))
    spellings = (text if is_code(text) else loosely(text) for text in column.counts.index)
    first = next(spellings)
    if present.empty or all(spelling == first for spelling in spellings):
        return Kind.CONSTANT
    if column.counts_of(_DATE.fullmatch).sum() > present.sum() / 2:
        return Kind.DATE
    # In camelCase too, each word of the name stands alone.
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", column.name).strip().casefold()
    numbers, words = column.numbers, column.words(is_blank_among_numbers)
    is_whole = bool((numbers % 1 == 0).all())
    if is_whole and _NAME_OF_AN_ID.search(name):
        is_site = len(present) <= min(_MOST_CLASSES, present.sum() / 2)
        return Kind.CATEGORIES if is_site else Kind.IDENTIFIER
    if len(numbers) and words.empty:
        if _NAME_OF_A_DATE.search(name) and numbers[0] > 10_000:
            return Kind.DATE
        if is_whole and _is_serial(column, name):
            return Kind.IDENTIFIER
        _refuse_dates_as_numbers(column)
        return Kind.NUMBERS
    is_varied = len(present) > max(_FEW_VALUES, present.sum() / 2)
    codes = words[[not _NUMBER_WITH_A_UNIT.fullmatch(text) for text in words.index]]
    if is_varied and is_whole and len(codes) > max(_FEW_VALUES, len(present) / 10):
        return Kind.IDENTIFIER
    _refuse_spoilt_numbers(column, words, present)
    return Kind.IDENTIFIER if is_varied else Kind.CATEGORIES


def _is_serial(column: Column, name: str) -> bool:
    """Whether whole numbers count the rows of each file, as measurements would not."""
    if column.counts.sum() < _MOST_CLASSES:
        return False
    for sheet in column.sheets:
        values = sheet.cells[column.key].map(any_number_in).astype(float).dropna()
        is_dense = values.max() - values.min() < 2 * len(values)
        is_counted = is_dense or values.is_monotonic_increasing or _NAME_OF_A_SERIAL.search(name)
        if not (values.is_unique and is_counted):
            return False
    return True


def _refuse_dates_as_numbers(column: Column) -> None:
    """A spreadsheet saves a date that has lost its format as a count of days."""
    numbers = column.numbers
    if len(numbers) >= _FEW_VALUES and numbers[0] >= _DAY_OF_2000 and numbers[-1] < _DAY_OF_2040:
        raise FedsealError(
            f"The column {column.name!r} runs from {numbers[0]:g} to {numbers[-1]:g}, as dates do "
            "when a spreadsheet saves them as numbers. List it in data.ignore if they are dates, "
            "and in data.numbers if not."
        )


def _refuse_spoilt_numbers(column: Column, words: pd.Series, present: pd.Series) -> None:
    """Numbers with units or remarks would silently become categories. Grades such as 3+ are."""
    with_units = words[[bool(_NUMBER_WITH_A_UNIT.fullmatch(text)) for text in words.index]]
    plain = column.counts_of(lambda text: not np.isnan(any_number_in(text))).sum()
    is_mostly_numbers = plain + with_units.sum() > present.sum() / 2
    is_graded = len(present) <= 2 * _FEW_VALUES and (not plain or words.min() >= 3)
    if not is_mostly_numbers or is_graded:
        return
    if not plain:
        raise FedsealError(
            f"{column.place_of(with_units.index[0])}, whose numbers all have a unit or a sign such "
            "as %. Write plain numbers (in a spreadsheet, format the column as Number), or list "
            "the column in data.categories or data.ignore."
        )
    raise FedsealError(
        f"{column.place_of(words.idxmin())}, which is not a plain number, though most cells "
        "there hold numbers. Write plain numbers without units, or list the column in "
        "data.categories or data.ignore."
    )


def kind_of_label(column: Column) -> Kind:
    """The column has no missing cells."""
    numbers, words = column.numbers, column.words(is_blank)
    if not words.empty:
        _refuse_spoilt_numbers(column, words, column.counts)
        if len(column.counts) > max(_MOST_CLASSES, column.counts.sum() / 2):
            raise FedsealError(
                f"The column {column.name!r} has another text in nearly every row, so there are no "
                "classes to predict. Name another in data.label."
            )
        return Kind.CATEGORIES
    is_whole = bool((numbers % 1 == 0).all())
    if len(numbers) <= (_MOST_CLASSES if is_whole else 2):
        return Kind.CATEGORIES
    is_counted = is_whole and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    if is_counted and len(numbers) <= _MOST_CLASS_CODES:
        raise FedsealError(
            f"The column {column.name!r} has every whole number from {numbers[0]:g} to "
            f"{numbers[-1]:g}. If they stand for classes, list it in data.categories. If it is a "
            "quantity to predict, list it in data.numbers."
        )
    return Kind.NUMBERS
