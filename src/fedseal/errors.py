"""The errors that fedseal raises on purpose. Their messages name a cause and hold no secret."""

import importlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

# A key's JSON, also after a shell has taken its quotes; its base64; and one secret alone.
_KEY_TEXT = re.compile(
    r"""secret[\\"']+\s*:|secret:\s*[\w+/]{43}|format[\\"']*\s*:[\s\\"']*fedseal-(key|claim)"""
    r"|\b(ewoi|ew0KI|eyJmb3JtYXQi)[A-Za-z0-9+/]{60}|(?<![^\s'\"=])[A-Za-z0-9+/]{43}=(?![^\s'\".:,])"
)
_NOT_A_NAME = (
    "A key's text was given in place of a file's name, and is not repeated here. Save it to a "
    "file, and give the name of that."
)


class FedsealError(Exception):
    """Bad input or a setting that cannot work. The message gives the cause and the remedy."""

    def __str__(self) -> str:
        message = super().__str__()  # it often quotes a path, which may have been a key's text
        return _NOT_A_NAME if _KEY_TEXT.search(message) else message


class CannotCheck(FedsealError):
    """A verification gave no answer, which is not the same as "not verified"."""


@contextmanager
def as_cannot_check() -> Iterator[None]:
    """Raises any `FedsealError` as `CannotCheck`, so that a check's caller catches one error."""
    try:
        yield
    except CannotCheck:
        raise
    except FedsealError as error:
        raise CannotCheck(str(error)) from None


def refuse_key_text(*arguments: object) -> None:
    """Call this before a library can quote an argument in an error of its own."""
    for argument in arguments:
        text = os.fsdecode(argument) if isinstance(argument, str | bytes | os.PathLike) else ""
        if _KEY_TEXT.search(text) and "://" not in text and not os.path.lexists(text):
            raise FedsealError(_NOT_A_NAME)


def needs_extra(module: str, extra: str = "suspects") -> Any:
    """Imports an optional package, or names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CannotCheck(
            f"This needs {module}: install fedseal with its [{extra}] extra."
        ) from None


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the valid name most like a misspelt one."""
    matches = get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"Did you mean '{matches[0]}'?" if matches else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def cannot_use(error: OSError, otherwise: object) -> FedsealError:
    """Names the file that failed, or `otherwise` if the error names none."""
    return FedsealError(f"Cannot use {error.filename or otherwise}: {error.strerror}.")
