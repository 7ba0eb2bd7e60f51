"""The base of whatever is stored in a key or a registry."""

import base64
import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from fedseal.errors import FedsealError
from fedseal.expansion import SECRET_BYTES

_LINE = 60


def _decode(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(value)
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def _encode(value: bytes) -> str | list[str]:
    # Short lines without spaces give a mail client nothing to wrap.
    text = base64.b64encode(value).decode()
    return (
        text if len(text) <= _LINE else [text[at : at + _LINE] for at in range(0, len(text), _LINE)]
    )


Blob = Annotated[bytes, BeforeValidator(_decode), PlainSerializer(_encode, when_used="json")]
Bytes32 = Annotated[Blob, Field(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
Shape = Annotated[tuple[Annotated[int, Field(ge=1, lt=1 << 63)], ...], Field(max_length=64)]


def canonical(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"))


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    def plain(self, without: set[str] | None = None) -> dict[str, Any]:
        """As JSON values. Absent fields are left out, so that new ones keep old hashes valid."""
        return self.model_dump(mode="json", exclude_none=True, exclude=without)

    def to_bytes(self) -> bytes:
        return canonical(self.plain()).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(content))
        except (ValueError, TypeError, RecursionError):
            raise FedsealError(
                f"The {cls.__name__.lower()} is damaged, or is something else."
            ) from None

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return []  # a printed record must not show its secret
