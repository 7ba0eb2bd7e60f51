"""The answer of a scan, and its table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedseal.errors import FedsealError
from fedseal.fingerprints.result import Trace
from fedseal.registry.entries import printable
from fedseal.storage import starts_with, write_atomically
from fedseal.wording import stated_p_value

RESULTS = TRACED, UNDECIDED, NOT_CHECKED, NOT_TRACED, OTHER_ARCHITECTURE = (
    "traced",
    "undecided",
    "not checked",
    "not traced",
    "other architecture",
)
_COLUMNS = "suspect,result,recipient,round,share,score,p_value,conclusive,remarks"
_MARK_OF_UTF8 = "\ufeff"  # without it, Excel reads the table in a legacy encoding
# Where a spreadsheet would begin a formula, also in a locale that splits cells at semicolons.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])")


@dataclass(frozen=True)
class Scanned:
    """One suspect of a scan."""

    suspect: str
    """Its name. That of a model on the Hub holds its commit."""
    result: str
    """One of: traced, undecided, not checked, not traced, other architecture."""
    trace: Trace | None = None
    """Its trace, corrected for the number of suspects, if there was an answer."""
    cause: str = ""
    """Why it was skipped, could not be checked, or is undecided."""

    @property
    def remarks(self) -> str:
        """The cause, and the trace's notes."""
        said = (*self.trace.notes, *self.trace.unchecked) if self.trace is not None else ()
        return " ".join(filter(None, (self.cause, *said)))


@dataclass(frozen=True)
class Scan:
    """The answer of `scan`. It is true if somebody is named."""

    rows: tuple[Scanned, ...]
    """One for each suspect, in the order in which they were given or listed."""

    def __bool__(self) -> bool:
        return any(row.result == TRACED for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Returns the rows as JSON values, as `fedseal scan --json` prints them."""
        return asdict(self)

    def __str__(self) -> str:
        counts = Counter(row.result for row in self.rows)
        tally = ", ".join(f"{counts[result]} {result}" for result in RESULTS if counts[result])
        lines = [f"Of {len(self.rows)} suspects: {tally}. P-values are corrected for their number."]
        for row in _by_urgency(self):
            if row.result == TRACED and row.trace:
                lines += [
                    f"  TRACED: {row.suspect} to {leak.recipient}, score {leak.z:.1f}, "
                    f"{stated_p_value(leak.p_value)}{'' if leak.conclusive else ', an indication'}"
                    for leak in row.trace.leaks
                ]
            elif row.result in (UNDECIDED, NOT_CHECKED):
                lines.append(f"  {row.result.upper()}: {row.suspect}. {row.remarks}")
        return "\n".join(map(printable, lines))


def require_free(path: Path) -> None:
    is_table = any(starts_with(path, mark + _COLUMNS) for mark in (_MARK_OF_UTF8, ""))
    if path.exists() and not is_table:
        raise FedsealError(f"{path} exists and is not a scan's table. Choose another with --out.")


def write_table(scan: Scan, path: Path) -> None:
    """A suspect has a line for each recipient that it names, and one if it names nobody."""
    text = io.StringIO()
    table = csv.DictWriter(text, _COLUMNS.split(","))
    table.writeheader()
    for row in _by_urgency(scan):
        about = {"suspect": _text(row.suspect), "result": row.result, "remarks": _text(row.remarks)}
        table.writerows([about | named for named in _named_in(row)] or [about])
    write_atomically(path, _MARK_OF_UTF8 + text.getvalue())


def _named_in(row: Scanned) -> Iterator[dict[str, str]]:
    for leak in row.trace.leaks if row.trace else ():
        yield {
            "recipient": _text(leak.recipient),
            "round": str(leak.round),
            "share": "" if leak.share is None else f"{leak.share:.3f}",
            "score": f"{leak.z:.1f}",
            "p_value": f"{leak.p_value:.2g}",
            "conclusive": "yes" if leak.conclusive else "no",
        }


def _by_urgency(scan: Scan) -> list[Scanned]:
    return sorted(scan.rows, key=lambda row: RESULTS.index(row.result))


def _text(cell: str) -> str:
    return _FORMULA.sub(r"\1'", printable(cell))
