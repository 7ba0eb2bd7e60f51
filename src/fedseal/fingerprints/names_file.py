"""A file of recipients' names: one a line, or a table with a column of names."""

import csv
import io
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.fingerprints.recipients import recipient_name
from fedseal.storage import read_bytes

MAX_NAMES_BYTES = 16 << 20
_HEADINGS = ("recipient", "name", "member", "institution", "organisation", "organization")
_SEPARATORS = ",;\t|"

Rows = dict[int, list[str]]
"""The cells of each line that is neither empty nor a comment, by the line's number."""


def read_names(path: Path) -> list[str]:
    """A name on a copy may later be accused, so a line that could mean two things is refused."""
    try:
        text = read_bytes(path, "file of names", MAX_NAMES_BYTES).decode("utf-8-sig")
        readings = [_rows(text, separator) for separator in _SEPARATORS]
    except UnicodeDecodeError:
        raise FedsealError(f"{path} is not UTF-8. Save it as text or CSV in UTF-8.") from None
    except csv.Error as error:
        raise FedsealError(f"{path} is not a list of names: {error}.") from None
    rows = max(readings, key=lambda rows: sum(len(cells) > 1 for cells in rows.values()))
    names = []
    for line, cell in (_under_heading(rows, path) or _only_cells(rows, path)).items():
        try:
            names.append(recipient_name(cell))
        except FedsealError as error:
            raise FedsealError(f"Line {line} of {path} holds no usable name. {error}") from None
    if not names:
        raise FedsealError(f"{path} holds no names. Write one on each line.")
    return names


def _rows(text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [cell.replace("\xa0", " ").strip() for cell in row]
        if any(cells) and not cells[0].startswith(("#", "sep=")):
            rows[reader.line_num] = cells
    return rows


def _is_heading(cell: str) -> bool:
    words = cell.casefold().replace("_", " ").rstrip(":").split()
    return bool(words) and all(word.removesuffix("s") in _HEADINGS for word in words)


def _under_heading(rows: Rows, path: Path) -> dict[int, str] | None:
    """The column that is headed as names, or None if there is no such heading."""
    top = next((line for line, cells in rows.items() if any(map(_is_heading, cells))), None)
    if top is None:
        return None
    heading = rows[top]
    columns = [place for place, cell in enumerate(heading) if _is_heading(cell)]
    columns = [place for place in columns if "recipient" in heading[place].casefold()] or columns
    if len(columns) > 1:
        raise FedsealError(
            f"Both '{heading[columns[0]]}' and '{heading[columns[1]]}' in {path} could be the "
            "column of names. Head the right one, and no other, 'recipient'."
        )
    if top - 1 in rows and sum(map(bool, rows[top - 1])) >= sum(map(bool, heading)):
        raise FedsealError(
            f"Line {top} of {path} looks like a heading, but the line above it may be a name. "
            "Delete whichever is no name."
        )
    (column,) = columns
    below = {line: cells for line, cells in rows.items() if line > top and cells != heading}
    if not below:
        raise FedsealError(f"{path} holds no names under its heading.")
    for line, cells in below.items():
        if any(cells[len(heading) :]):
            raise _several(path, line, cells)
    return {line: cells[column] if column < len(cells) else "" for line, cells in below.items()}


def _only_cells(rows: Rows, path: Path) -> dict[int, str]:
    for line, cells in rows.items():
        if sum(map(bool, cells)) > 1:
            raise _several(path, line, cells)
    return {line: "".join(cells) for line, cells in rows.items()}


def _several(path: Path, line: int, cells: list[str]) -> FedsealError:
    first, *others = filter(None, cells)
    more = f" and '{others[0][:40]}'" if others else ""
    return FedsealError(
        f"Line {line} of {path} may hold one name or several: '{first[:40]}'{more}. Write one name "
        "a line, in double quotes if it has a comma, or head a table's column 'recipient'."
    )
