"""Recipients' names, and the labels of releases."""

import unicodedata

from fedseal.errors import FedsealError
from fedseal.wording import folded_name

MAX_NAME_LENGTH = 200


class KnownNames:
    """A keeper's recipients, among whom a name is looked up in constant time."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._by_folded: dict[str, str] = {}

    def add(self, name: str) -> None:
        if name not in self.names:
            self.names.add(name)
            self._by_folded.setdefault(folded_name(name), name)

    def require_distinct(self, name: str) -> None:
        """Refuses a new name that people, or a file system, would take for a known one."""
        if name not in self.names and (other := self._by_folded.get(folded_name(name))):
            raise FedsealError(
                f"'{name}' differs from the recipient '{other}' only in case, spacing or the form "
                f"of its letters. Write '{other}' for the same recipient, or choose another name."
            )


def recipient_name(given: str) -> str:
    """A name in one spelling, however its accents and outer spaces were typed."""
    return _one_line(given, "A recipient's name")


def release_label(given: str | None) -> str | None:
    return None if given is None else _one_line(given, "A release's label")


def _one_line(given: str, subject: str) -> str:
    text = unicodedata.normalize("NFC", str(given)).strip()
    if not (
        isinstance(given, str | int) and 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()
    ):
        raise FedsealError(f"{subject} is one line of 1 to {MAX_NAME_LENGTH} printable characters.")
    return text
