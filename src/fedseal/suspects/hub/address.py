"""The name of a model on the Hub: `hf://ORG/NAME[@REVISION][/FILE]`."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from fedseal.errors import CannotCheck

_SCHEME = "hf://"
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_ADDRESS = re.compile(
    rf"(?P<repository>{_PART}/{_PART})(@(?P<revision>refs/pr/\d+|[^/@]+))?(/(?P<path>.*))?"
)
_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/(?P<repository>{_PART}/{_PART})"
    r"(/(tree|blob|resolve)/(?P<revision>[^/?]+)(/(?P<path>[^?]*))?)?/?(\?.*)?"
)
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30}")


def is_on_hub(source: object) -> bool:
    """The address of a model's page, as a browser shows it, counts too."""
    if not isinstance(source, str):
        return False
    return source.lower().startswith(_SCHEME) or _PAGE.fullmatch(source) is not None


@dataclass(frozen=True)
class Address:
    """A repository, or one file or folder in it."""

    repository: str
    revision: str = "main"
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """The text may be a bare ORG/NAME. A wrong one is not repeated, as it may hold a token."""
        page = _PAGE.fullmatch(text)
        found = page or _ADDRESS.fullmatch(re.sub(f"(?i)^{_SCHEME}", "", text))
        if not found or _TOKEN.search(text):
            raise CannotCheck(
                "A model on the Hub is named hf://ORG/NAME[@REVISION][/FILE]. A token goes into "
                "HF_TOKEN, and not into the name."
            )
        path = (found["path"] or "").strip("/")
        revision = unquote(found["revision"] or "main")
        return cls(found["repository"], revision, unquote(path) if page else path)

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision.replace('/', '%2F')}"
        return f"{_SCHEME}{self.repository}{revision}/{self.path}".removesuffix("/")
