"""What a registry says beside its founders' commitments: names, later changes and timestamps."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.records import Blob, Bytes32, Record, canonical
from fedseal.registry.commitments import Commitment
from fedseal.settings import MAX_CLIENTS

MAX_NAME = 200
MAX_STAMP_BYTES = 1 << 16
_LONGEST_LINE = 10_000
# Controls, line breaks, lone surrogates and changes of direction could disguise a printed line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NAME_RULE = f"A name is one line of 1 to {MAX_NAME} printable characters"


def printable(text: str) -> str:
    """Another party's text as one line, which cannot pose as a line of ours."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text[:_LONGEST_LINE])


def _valid_name(name: str) -> str:
    if not name.strip() or len(name) > MAX_NAME or _UNPRINTABLE.search(name):
        raise ValueError(_NAME_RULE)
    return name


def checked_name(name: str) -> str:
    """A name that a user gave, without the space around it."""
    try:
        return _valid_name(name.strip())
    except (ValueError, AttributeError, TypeError):
        raise FedsealError(f"{_NAME_RULE}, and {str(name)[:40]!r} is not.") from None


Name = Annotated[str, AfterValidator(_valid_name)]
ClientNumber = Annotated[int, Field(ge=0, lt=MAX_CLIENTS)]


class Institution(Record):
    """Who stands behind a client's number, or behind the server."""

    client: ClientNumber | None = None
    name: Name


class StartingModel(Record):
    """The model that training began from."""

    name: Name | None = None
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    """Of the tensors' names, shapes and values, so it is the same in any file format."""

    @classmethod
    def of(cls, weights: Mapping[str, Tensor], name: str | None = None) -> Self:
        digest = hashlib.sha256()
        for tensor in sorted(weights):
            values = weights[tensor].detach().to("cpu", torch.float32).contiguous()
            digest.update(canonical([tensor, list(values.shape)]).encode())
            digest.update(values.numpy().astype("<f4", copy=False).tobytes())
        return cls(name=None if name is None else checked_name(name), sha256=digest.hexdigest())


class _Entry(Record):
    round: int | None = Field(default=None, ge=0)
    """How many rounds had been closed."""
    signature: Blob = b""
    """The server's, on the registry's digest up to and with this entry."""


class Joined(_Entry):
    """A client came after training had begun, or came back."""

    kind: Literal["join"] = "join"
    commitment: Commitment
    institution: Name | None = None


class Left(_Entry):
    """A client takes no further part. Its key stays good for what it helped to train."""

    kind: Literal["leave"] = "leave"
    client: ClientNumber


class Replaced(_Entry):
    """A client lost its key, and goes on with a new one."""

    kind: Literal["replace"] = "replace"
    commitment: Commitment


class Fingerprinted(_Entry):
    """The keeper of fingerprints committed to its secrets."""

    kind: Literal["fingerprints"] = "fingerprints"
    keeper: Bytes32
    """Its public key."""
    hashes: tuple[Bytes32, ...] | None = None
    """Of recipients' secrets with their names, and of unmarked models."""


Entry = Annotated[Joined | Left | Replaced | Fingerprinted, Field(discriminator="kind")]


class Stamp(Record):
    """A timestamp authority's signed answer (RFC 3161) on one of the registry's digests."""

    entries: int = Field(ge=0)
    """How many entries that digest covers."""
    response: Blob = Field(max_length=MAX_STAMP_BYTES)
