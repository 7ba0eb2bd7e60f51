"""Which suspect gave a saved answer."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from fedseal.errors import CannotCheck


@dataclass(frozen=True)
class Origin:
    """A suspect as it was asked. It is stored with every answer, and holds no credential."""

    name: str = field(compare=False)
    """For messages. Of a URL it is only the server, because even a path may hold a token."""
    sha256: str
    """Of the whole name or, for a model file, of its content."""
    settings: dict[str, Any]
    """What else decides the answers, such as the name of the served model."""
    seed: str = field(default="", compare=False)
    """What random prompts were drawn from."""

    @classmethod
    def of(cls, name: str, settings: dict[str, Any] | None = None, seed: str = "") -> Self:
        """`name` is the suspect's own, in which a URL has neither a user part nor a query."""
        shown = f"{(url := urlsplit(name)).scheme}://{url.netloc}" if "://" in name else name
        return cls(shown, hashlib.sha256(name.encode()).hexdigest(), settings or {}, seed)

    @classmethod
    def stored_in(cls, record: dict[str, Any], place: str) -> Self | None:
        """None for a record that does not say, as in a user's own file of text."""
        stored = record.get("fedseal")
        if stored is None:
            return None
        types = {"name": str, "sha256": str, "settings": dict, "seed": str}
        if not isinstance(stored, dict) or {k: type(v) for k, v in stored.items()} != types:
            raise CannotCheck(f"{place} is damaged, or is from a later fedseal.")
        return cls(**stored)

    def to_record(self) -> dict[str, Any]:
        return {"fedseal": vars(self)}

    def __str__(self) -> str:
        settings = ", ".join(f"{name} {value!r}" for name, value in self.settings.items())
        return f"{self.name} ({settings})" if settings else self.name
