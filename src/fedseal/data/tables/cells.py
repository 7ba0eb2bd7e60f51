"""What the text of one cell stands for: nothing, a number, or a category."""

import math
import re
import unicodedata

_BLANKS = {
    *("", "na", "n/a", "n.a.", "nan", "null", "?", "<na>", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
}
_BLANKS_AMONG_NUMBERS = _BLANKS | {"-", "--", ".", "none", "unknown", "missing"}
_PLAIN_PUNCTUATION = str.maketrans("\u2212\u2013\u2014\u2018\u2019", "---''", "\0\u200b\ufeff")
_SHORT_WORDS = {"m", "f", "y", "n", "no", "ja", "si", "ok"}
_FULL_WIDTH = str.maketrans("．，－＋", ".,-+")
_LARGEST = 1e100  # so that squares can be summed


def _number_with(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
    whole = rf"(?:\d+|{grouped})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_NUMBER = {".": _number_with(".", ", '"), ",": _number_with(",", ". '")}
_AS_PYTHON_WRITES = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def cleaned(text: str) -> str:
    """The text without what editors and operating systems change unseen."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFC", text).translate(_PLAIN_PUNCTUATION)
    return " ".join(text.split())


def is_blank(text: str) -> bool:
    return text.casefold() in _BLANKS


def is_blank_among_numbers(text: str) -> bool:
    """Among words, "none" or "-" may be a category."""
    return text.casefold() in _BLANKS_AMONG_NUMBERS


def is_code(text: str) -> bool:
    """In so short a text, case may matter, as it does in the genotypes Aa and aa."""
    return len(text) <= 2 and text.isalpha() and text.casefold() not in _SHORT_WORDS


def number_in(text: str, decimal: str) -> float:
    """The number that the text is with this decimal mark, or NaN."""
    text = text.translate(_FULL_WIDTH)
    if not _NUMBER[decimal].fullmatch(text):
        return math.nan
    number = float(text.translate(_AS_PYTHON_WRITES[decimal]))
    return number if abs(number) < _LARGEST else math.nan


def any_number_in(text: str) -> float:
    """The number with either decimal mark, where it matters little which is meant."""
    number = number_in(text, ".")
    return number_in(text, ",") if math.isnan(number) else number


def loosely(text: str) -> str:
    """What all spellings of a name or a category share: Non-smoker and non smoker, or 1 and 1.0."""
    if not math.isnan(number := any_number_in(text)):
        return f"{number + 0.0:.17g}" if number.is_integer() else repr(number)
    folded = unicodedata.normalize("NFKC", text).casefold()
    # A gap between two digits stays, since 1-2 is not 12.
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)|(?<=\d)[ _-]+(?=[^\W\d])|(?<=\w)\.$", "", folded)
