"""How parties, names, times, p-values and commands are written in messages."""

import shlex
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime


def party_name(client: int | None) -> str:
    return "the server" if client is None else f"client {client}"


def folded_name(name: str) -> str:
    """The same for all spellings that people or a file system may take for one name.

    File systems ignore case or Unicode forms, and Windows drops a name's last dots.
    """
    upper = unicodedata.normalize("NFKD", name).upper()
    return " ".join(unicodedata.normalize("NFKD", upper.casefold()).split()).rstrip(". ")


def counted(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def stated_time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def as_ranges(numbers: tuple[int, ...] | list[int]) -> str:
    """Sorted numbers as "0-3, 7"."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))


def some_of(names: Sequence[str], most: int = 6) -> str:
    """A list that is short enough for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def stated_p_value(p_value: float) -> str:
    """Floats end near 1e-300, so the smallest p-values are only bounds."""
    return "p < 1e-290" if p_value < 1e-290 else f"p = {p_value:.2g}"


def command_line(*words: object) -> str:
    return shlex.join(["fedseal", *map(str, words)])
