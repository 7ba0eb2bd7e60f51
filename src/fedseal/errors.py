"""The errors that fedseal raises on purpose. Their messages name a cause and hold no secret."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedsealError(Exception):
    """Bad input or a setting that cannot work. The message gives the cause and the remedy."""


class CannotCheck(FedsealError):
    """A verification gave no answer, which is not the same as "not verified"."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the valid name most like a misspelt one."""
    matches = get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"Did you mean '{matches[0]}'?" if matches else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
