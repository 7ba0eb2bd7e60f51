"""One table as text, and the numbers in its columns."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fedseal.data.tables.cells import cleaned, is_blank_among_numbers, loosely, number_in
from fedseal.errors import FedsealError


@dataclass(frozen=True)
class Sheet:
    """Cleaned cells, under the loose spelling of each column's name, by a spreadsheet's rows."""

    name: str
    cells: pd.DataFrame
    titles: dict[str, str]
    """Each column's name as it is written."""
    separator: str = ","
    decimal: str | None = None
    """The user's word on numbers such as 1,234."""

    @classmethod
    def of(cls, name: str, titles: list[str], cells: pd.DataFrame, separator: str) -> "Sheet":
        """From columns of text, with a title each."""
        known: dict[str, str] = {}
        for title in map(cleaned, titles):
            if loosely(title) in known:
                raise FedsealError(
                    f"{name} has the columns {known[loosely(title)]!r} and {title!r}. Rename one."
                )
            known[loosely(title)] = title
        return cls(name, cells.set_axis(list(known), axis=1), known, separator)

    def rows(self, chosen: pd.Series | np.ndarray) -> "Sheet":
        return replace(self, cells=self.cells[chosen])

    def place_of(self, column: str, value: str) -> str:
        """The first cell with this value, for a message."""
        row = (self.cells[column] == value).idxmax()
        return f"{self.name} has {value[:60]!r} in row {row} of the column {self.titles[column]!r}"

    def numbers(self, column: str) -> np.ndarray:
        """The column's numbers, with NaN where one is missing."""
        positions, texts = pd.factorize(self.cells[column])
        with_point, with_comma = readings = _readings(texts)
        for text in texts[np.isnan(readings).all(0)]:
            if not is_blank_among_numbers(text):
                raise FedsealError(
                    f"{self.place_of(column, text)}, which is not a number. Write a plain number "
                    "there, or leave the cell empty."
                )
        unclear = texts[abs(with_point - with_comma) > 0]
        mark = (
            self._decimal_mark(column, _marks_shown(readings), unclear[0]) if len(unclear) else "."
        )
        first, second = readings if mark == "." else readings[::-1]
        return np.where(np.isnan(first), second, first)[positions]

    def _decimal_mark(self, column: str, shown: set[str], unclear: str) -> str:
        """Whether 1,234 is over a thousand shows in the column's other cells, or in the file's."""
        if len(shown) != 1:
            shown = {self.decimal} if self.decimal else shown or set(self._marks_in_file)
            if self.separator == "," and "." in unclear and not self.decimal:
                shown.add(".")  # commas between cells are evidence of decimal points too
        if len(shown) == 1:
            return shown.pop()
        raise FedsealError(
            f"{self.place_of(column, unclear)}, which may be {number_in(unclear, '.'):g} or "
            f"{number_in(unclear, ','):g}. Set data.decimal (or --decimal in predict) to "
            "'.' or ',', whichever is the decimal mark, or save numbers without marks between "
            "thousands."
        )

    @property
    def has_decimal_commas(self) -> bool:
        """Where no cell shows it, semicolons do."""
        shown = {self.decimal} if self.decimal else self._marks_in_file
        return shown == {","} or (not shown and self.separator == ";")

    @cached_property
    def _marks_in_file(self) -> set[str]:
        columns = (_readings(pd.Index(cells.unique())) for _, cells in self.cells.items())
        return set().union(*map(_marks_shown, columns))


def _readings(texts: pd.Index) -> np.ndarray:
    """A row of the numbers with a decimal point, and a row of those with a decimal comma."""
    return np.array([list(map(partial(number_in, decimal=mark), texts)) for mark in ".,"])


def _marks_shown(readings: np.ndarray) -> set[str]:
    """The decimal marks without which some cell would be no number."""
    fits = ~np.isnan(readings)
    return {mark for mark, own, other in zip(".,", fits, fits[::-1]) if (own & ~other).any()}
