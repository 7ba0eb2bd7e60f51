"""How a table's columns become a model's inputs. A model file carries this beside its weights."""

from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field, FiniteFloat

from fedseal.data.tables.cells import is_blank, loosely
from fedseal.errors import FedsealError
from fedseal.records import Record
from fedseal.wording import some_of

if TYPE_CHECKING:  # pandas loads slowly
    from fedseal.data.tables.sheet import Sheet


MOST_DEVIATIONS = 10


class NumberColumn(Record):
    """One standardised input, which is 0 where the number is missing."""

    name: str
    mean: FiniteFloat
    deviation: FiniteFloat = Field(gt=0)
    marks_missing: bool
    """Whether a second input is 1 where the number is missing."""

    @property
    def width(self) -> int:
        return 1 + self.marks_missing

    def standardised(self, sheet: "Sheet") -> np.ndarray:
        return (sheet.numbers(loosely(self.name)) - self.mean) / self.deviation

    def inputs(self, sheet: "Sheet") -> np.ndarray:
        # One wild value would otherwise make training diverge.
        values = self.standardised(sheet).clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        return np.column_stack([np.nan_to_num(values), np.isnan(values)])[:, : self.width]


class CategoryColumn(Record):
    """An input for each category, which is 1 in the rows that have it."""

    name: str
    categories: tuple[str, ...]
    has_others: bool
    """Whether training had rarer categories too, which count as missing."""

    @property
    def width(self) -> int:
        return len(self.categories)

    def positions(self, sheet: "Sheet") -> np.ndarray:
        """Each row's place among the categories, or -1."""
        column = loosely(self.name)
        exact = {category: at for at, category in enumerate(self.categories)}
        loose = {loosely(category): at for category, at in exact.items()}
        found = {}
        for text in sheet.cells[column].unique():
            found[text] = exact.get(text, loose.get(loosely(text), -1))
            if found[text] < 0 and not (self.has_others or is_blank(text)):
                raise FedsealError(
                    f"{sheet.place_of(column, text)}, and the model knows only "
                    f"{some_of(list(map(repr, self.categories)), 12)}. Write one of those, or "
                    "leave the cell empty."
                )
        return np.asarray(sheet.cells[column].map(found), dtype=np.int64)

    def inputs(self, sheet: "Sheet") -> np.ndarray:
        return np.asarray(self.positions(sheet)[:, None] == np.arange(self.width))


class TableEncoding(Record):
    """The columns in the order of their inputs, and the column to predict."""

    version: Literal[1] = 1
    columns: tuple[NumberColumn | CategoryColumn, ...] = Field(min_length=1)
    label: NumberColumn | CategoryColumn

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def predicts_number(self) -> bool:
        return isinstance(self.label, NumberColumn)

    def inputs(self, sheet: "Sheet") -> np.ndarray:
        if absent := [repr(c.name) for c in self.columns if loosely(c.name) not in sheet.titles]:
            raise FedsealError(
                f"{sheet.name} lacks columns that the model takes: {some_of(absent)}. "
                "Add them, with empty cells where nothing is known."
            )
        return np.hstack([column.inputs(sheet) for column in self.columns], dtype=np.float32)
