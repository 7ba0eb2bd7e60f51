"""What a party says of a case: its reference, the legal names, and where the suspect was found.

Nothing here is tested, so a finding always says whose statement it is.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Self

from pydantic import Field

from fedseal.errors import FedsealError, nearest
from fedseal.fingerprints.recipients import recipient_name
from fedseal.records import Record

MAX_LENGTH = 1000
Line = Annotated[str, Field(min_length=1, max_length=MAX_LENGTH)]
Accused = str | Mapping[str, str] | None
"""One legal name, or one for each recipient."""


class Particulars(Record):
    case_reference: Line | None = None
    claimant: Line | None = None
    accused: Line | None = None
    recipients: dict[Line, Line] | None = None
    """For an accused recipient, its legal name."""
    found_at: Line | None = None
    arbiter: Line | None = None

    @classmethod
    def of(
        cls,
        case_reference: str | None,
        claimant: str | None,
        accused: Accused,
        found_at: str | None,
        arbiter: str | None = None,
    ) -> Self:
        by_recipient = accused if isinstance(accused, Mapping) else {}
        return cls(
            case_reference=_line(case_reference),
            claimant=_line(claimant),
            accused=None if isinstance(accused, Mapping) else _line(accused),
            recipients={recipient_name(r): _required(n) for r, n in by_recipient.items()} or None,
            found_at=_line(found_at),
            arbiter=_line(arbiter),
        )

    def require_fits(self, recipients: Collection[str]) -> None:
        """A legal name must say whose it is, or it could stand beside another's fingerprint."""
        if self.accused and recipients:
            raise FedsealError(
                f"Say which recipient “{self.accused}” is: write --accused 'RECIPIENT=NAME', or "
                "in Python give a dictionary."
            )
        for name in self.recipients or ():
            if not recipients:
                raise FedsealError("A claim of a mark has no recipients. Write --accused NAME.")
            if name not in recipients:
                raise FedsealError(
                    f"'{name}' is given a legal name, but is no recipient in this case. "
                    f"{nearest(name, sorted(recipients))}"
                )

    def only_about(self, recipients: Collection[str]) -> "Particulars | None":
        """Without the legal names of those who are not accused. None if nothing is left."""
        names = {r: name for r, name in (self.recipients or {}).items() if r in recipients}
        left = self.model_copy(update={"recipients": names or None})
        return left if left.plain() else None

    def rows(self) -> Iterator[tuple[str, str]]:
        rows = [
            ("Case reference", self.case_reference),
            ("Claimant", self.claimant),
            ("Accused", self.accused),
            *((f"Accused, as the recipient “{r}”", n) for r, n in (self.recipients or {}).items()),
            ("Where the suspect was found", self.found_at),
        ]
        return ((subject, text) for subject, text in rows if text)


def _line(given: str | None) -> str | None:
    return None if given is None else _required(given)


def _required(given: str) -> str:
    text = " ".join(str(given).split())
    if not (0 < len(text) <= MAX_LENGTH and text.isprintable()):
        raise FedsealError(
            f"A name, a reference or a place has 1 to {MAX_LENGTH:,} printable characters."
        )
    return text
