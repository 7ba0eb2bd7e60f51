"""Recipients' names."""

import unicodedata
from collections.abc import Collection

from fedseal.errors import FedsealError

MAX_NAME_LENGTH = 200


def recipient_name(given: str) -> str:
    """A name in one spelling, however its accents and outer spaces were typed."""
    name = unicodedata.normalize("NFC", str(given)).strip()
    if not (
        isinstance(given, str | int) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
    ):
        raise FedsealError(
            f"A recipient's name is one line of 1 to {MAX_NAME_LENGTH} printable characters."
        )
    return name


def require_distinct(name: str, known: Collection[str]) -> None:
    """Refuses a new name that people, or a file system, would take for a known one."""
    if name in known:
        return
    folded = folded_name(name)
    for other in known:
        if folded_name(other) == folded:
            raise FedsealError(
                f"'{name}' differs from the recipient '{other}' only in case, spacing or the form "
                f"of its letters. Write '{other}' for the same recipient, or choose another name."
            )


def folded_name(name: str) -> str:
    """The same for all spellings that may share a folder. Windows drops a name's last dots."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(". ")
