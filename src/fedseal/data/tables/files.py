"""A CSV file as people and spreadsheets save it, or a DataFrame, as a sheet; and back."""

import csv
import io
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from fedseal.data.tables.cells import any_number_in, cleaned, loosely
from fedseal.data.tables.sheet import Sheet
from fedseal.errors import FedsealError, nearest
from fedseal.storage import read_bytes, write_atomically
from fedseal.wording import some_of

log = logging.getLogger("fedseal")

_MAX_BYTES = 256 << 20
_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_TOTALS = {"total", "totals", "total:", "grandtotal", "sum", "summe", "gesamt", "average", "mean"}
_QUOTE_THEM = "Give each row one cell for each column, and quote cells that hold a separator."


@dataclass(frozen=True)
class _Header:
    """A row that may name the columns, and the text below it."""

    titles: list[str]
    separator: str
    row: int
    end: int


def read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    """The header is the first row that has one of the `wanted` names."""
    text = _text_of(path)
    header = _find_header(text, wanted, path)
    if header.row > 1:
        log.info("%s: the columns are named in row %d. Rows above are skipped.", path, header.row)
    cells = _cells_below(header, text, path)
    named = [at for at, title in enumerate(header.titles) if title]
    blank = cells.fillna("").eq("")
    # A first column without a name holds the row labels of pandas or R.
    too_long = ~blank.drop(columns=[0, *named]).all(axis=1)
    too_short = cells[named].isna().any(axis=1) & ~blank.all(axis=1)
    for wrong, fault in ((too_long, "a cell in no named column"), (too_short, "too few cells")):
        if wrong.any():
            raise FedsealError(f"Row {wrong.idxmax()} of {path} has {fault}. {_QUOTE_THEM}")
    titles = [header.titles[at] for at in named]
    is_header = cells[named].eq(titles).all(axis=1)  # as where files were joined
    cells = cells.loc[~blank.all(axis=1) & ~is_header, named]
    if cells.empty:
        raise FedsealError(f"{path} has no rows below its header.")
    sheet = Sheet.of(str(path), titles, cells, header.separator)
    _refuse_totals(sheet)
    return sheet


def sheet_of_frame(frame: pd.DataFrame) -> Sheet:
    def text_of(value: object) -> str:
        # With an exponent, no number can be taken for one with a point between its thousands.
        if isinstance(value, float | np.floating):
            return np.format_float_scientific(value)
        return cleaned(str(value))

    cells = frame.astype(object).map(text_of).mask(frame.isna(), "").astype(object)
    return Sheet.of("The table", list(map(str, frame.columns)), cells, ",")


def write_table(path: Path, frame: pd.DataFrame, like: Sheet) -> None:
    """With the separator and decimal mark of another file, so that the same program opens both."""
    text = (
        frame.map(_never_a_formula)
        .rename(columns=_never_a_formula)
        .to_csv(
            sep=like.separator,
            decimal="," if like.has_decimal_commas else ".",
            float_format="%.7g",
            index=False,
        )
    )
    write_atomically(path, text.encode("utf-8-sig"))


def _never_a_formula(cell: object) -> object:
    """A spreadsheet would run text that begins as a formula does."""
    if isinstance(cell, str) and re.match("[=+@-].", cell) and np.isnan(any_number_in(cell)):
        return f"'{cell}"
    return cell


def _text_of(path: Path) -> str:
    content = io.BytesIO(read_bytes(path, "table", _MAX_BYTES))
    try:
        return io.TextIOWrapper(content, encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise FedsealError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _find_header(text: str, wanted: Sequence[str], path: Path) -> _Header:
    rows, stream = [], io.StringIO(text)
    for separator in _SEPARATORS:
        stream.seek(0)
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # under the wrong separator, a quote may never close
            for row, cells in enumerate(islice(reader, _ROWS_ABOVE_HEADER + 1), 1):
                rows.append(_Header(list(map(cleaned, cells)), separator, row, stream.tell()))
    rows.sort(key=lambda header: (header.row, -len(header.titles)))
    keys = set(map(loosely, wanted))
    having = [header for header in rows if keys.intersection(map(loosely, header.titles))]
    several = [header for header in rows if sum(map(bool, header.titles)) > 1]
    if having:  # a title above the table may be a column's name too
        return next((header for header in having if header in several), having[0])
    if not several:
        raise FedsealError(
            f"{path} is empty, or has no columns that commas, semicolons, tabs or bars separate."
        )
    titles = several[0].titles
    found = f"Row {several[0].row} has {some_of([repr(title[:40]) for title in titles], 30)}."
    if sum(not np.isnan(any_number_in(title)) for title in titles) > len(titles) / 4:
        found += " Add a first row that names the columns."
    elif wanted:
        found += f" {nearest(wanted[0], titles)}"
    if wanted:
        raise FedsealError(f"{path} has no column {wanted[0]!r}. {found}")
    raise FedsealError(f"Set data.label (or --label) to the column of {path} to predict. {found}")


def _cells_below(header: _Header, text: str, path: Path) -> pd.DataFrame:
    """Cleaned text by row number, with room for one cell too many. A cell that is absent is NaN."""
    # These lines set the width, and keep the line numbers of pandas' errors those of the file.
    filler = (header.separator.join("x" * (len(header.titles) + 1)) + "\n") * header.row
    try:
        cells = pd.read_csv(
            io.StringIO(filler + text[header.end :]),
            sep=header.separator,
            header=None,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            engine="python",  # the faster one fills short rows in, and so hides them
        )
    except (pd.errors.ParserError, csv.Error) as error:
        line = str(error).partition(" in line ")[2].partition(",")[0]
        fault = f"Row {line} of {path} has too many cells" if line else f"{path} has a stray quote"
        raise FedsealError(f"{fault}. {_QUOTE_THEM}") from None
    cells.index += 1
    return cells.iloc[header.row :].map(cleaned, na_action="ignore").astype(object)


def _refuse_totals(sheet: Sheet) -> None:
    for column, cells in sheet.cells.items():
        last = cells.iloc[-1]
        if loosely(last) in _TOTALS and len(cells) > 1 and (cells == last).sum() == 1:
            raise FedsealError(
                f"{sheet.place_of(column, last)}, which seems to sum up the others. Remove it."
            )
