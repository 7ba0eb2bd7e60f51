"""The small signed files that the parties exchange. Each comes from an opponent."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, ValidationError

from fedseal.errors import FedsealError
from fedseal.fingerprints.recipients import recipient_name
from fedseal.parcels import protocol
from fedseal.parcels.protocol import BLOCKS
from fedseal.records import Blob, Bytes32, Record, canonical
from fedseal.registry.commitments import is_signed
from fedseal.registry.entries import Name
from fedseal.registry.keys import signing_key
from fedseal.storage import as_list, read_json

MAX_DOCUMENT_BYTES = 1 << 20
MAX_MODELS = 100
MAX_DISCLOSURES = 4
"""Each tells the keeper a little about the bits, so a request answers only this many claims."""
AnyRecord = TypeVar("AnyRecord", bound=Record)
RecipientKeys = Mapping[str, str | Iterable[str]] | None
"""For each name, one public key or several, in hexadecimal."""


def _one_spelling(name: str) -> str:
    if recipient_name(name) != name:
        raise ValueError("the name is not in its usual spelling")
    return name


def _valid_key(key: bytes) -> bytes:
    """Anybody can sign for a key of small order, so its owner could deny having done so."""
    if not protocol.is_valid(key):
        raise ValueError("it is not a public key")
    return key


PublicKey = Annotated[Bytes32, AfterValidator(_valid_key)]
Proof = Annotated[Blob, Field(min_length=64, max_length=64)]
ModelTags = Annotated[tuple[Bytes32, ...], Field(min_length=1, max_length=MAX_MODELS)]


def model_tag(sha256: str) -> bytes:
    """Names a model to a recipient. Its own hash stays secret, since it seeds a trace's queries."""
    return hashlib.sha256(f"fedseal model tag {sha256}".encode()).digest()


class _Signed(Record):
    signature: Blob = Field(default=b"", max_length=64)

    def _statement(self) -> bytes:
        return f"fedseal parcel document {canonical(self.plain({'signature'}))}".encode()

    def signed(self, secret: bytes) -> Self:
        signature = signing_key(secret).sign(self._statement())
        return self.model_validate(self.plain() | {"signature": signature})

    def is_signed_by(self, public_key: bytes) -> bool:
        return is_signed(public_key, self._statement(), self.signature)


class Terms(Record):
    """Who asks whom for what."""

    recipient: Annotated[Name, AfterValidator(_one_spelling)]
    public_key: PublicKey
    keeper: PublicKey | None = None
    release: Name | None = None
    models: ModelTags | None = None
    made: Name
    """By the recipient's own clock."""

    @property
    def context(self) -> bytes:
        return hashlib.sha256(self.to_bytes()).digest()

    def breach(self, keeper: bytes, release: str | None, models: tuple[bytes, ...]) -> str | None:
        """What a parcel or a claim has in place of what was asked for, or None."""
        if self.keeper not in (None, keeper):
            return "another keeper"
        if self.release not in (None, release):
            return "another release"
        if self.models is not None and set(models) != set(self.models):
            return "another model"
        return None


class SignedRequest(_Signed):
    """A recipient's commitment to its secret number."""

    format: Literal["fedseal-request"] = "fedseal-request"
    version: Literal[1] = 1
    terms: Terms
    points: Blob = Field(min_length=32 * BLOCKS, max_length=32 * BLOCKS)
    scalar_sum: Bytes32
    proof: Proof

    @cached_property
    def digest(self) -> bytes:
        """Without the signature, since its signer could make another for the same request."""
        return hashlib.sha256(self._statement()).digest()

    @property
    def each_point(self) -> list[protocol.Point]:
        return split(self.points)

    @property
    def number_point(self) -> protocol.Point:
        return protocol.number_point(self.each_point, self.scalar_sum)

    def fault(self) -> str | None:
        if not self.is_signed_by(self.terms.public_key):
            return "its signature does not match"
        if not protocol.is_sound(self.each_point, self.scalar_sum, self.proof, self.terms.context):
            return "its points do not commit to a number that its maker knows"
        return None


class DeliveryNote(_Signed):
    """The keeper's statement of what it sent for a request. The recipient keeps it."""

    format: Literal["fedseal-parcel"] = "fedseal-parcel"
    version: Literal[1] = 1
    request: Bytes32
    keeper: PublicKey
    release: Name | None = None
    models: ModelTags
    sha256: Bytes32
    """Of all that comes before the note in the parcel."""


class Disclosure(Record):
    """An accused's answer to the bits that a claim read from a suspect."""

    format: Literal["fedseal-disclosure"] = "fedseal-disclosure"
    version: Literal[1] = 1
    request: Bytes32
    readings: str = Field(pattern="^[0-9a-f]{1,200}$")
    matches: int = Field(ge=0, le=BLOCKS)
    earlier: int = Field(ge=0, lt=MAX_DISCLOSURES)
    """How many other readings this request has answered."""
    note: DeliveryNote | None = None
    proof: Proof = bytes(64)

    @property
    def context(self) -> bytes:
        return hashlib.sha256(canonical(self.plain({"proof"})).encode()).digest()


def split(joined: bytes) -> list[bytes]:
    return [joined[start : start + 32] for start in range(0, len(joined), 32)]


def read_document(kind: type[AnyRecord], path: Path, what: str) -> AnyRecord:
    """`what` is the format's name without "fedseal-"."""
    if path.exists() and not path.is_file():
        raise FedsealError(f"{path} is not a {what}: it is a folder, a pipe or a device.")
    content = read_json(path, what, MAX_DOCUMENT_BYTES, format=f"fedseal-{what}")
    if content.get("format") != f"fedseal-{what}":
        raise FedsealError(f"{path} is not a fedseal {what}.")
    return validated(kind, content, f"The {what} {path}")


def validated(kind: type[AnyRecord], content: Any, subject: str) -> AnyRecord:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        # Only our own names of fields are quoted, since the rest is the opponent's text.
        known = {*kind.model_fields, *Terms.model_fields}
        place = [name for name in error.errors()[0]["loc"] if name in known] or ["content"]
    except FedsealError:
        place = ["recipient"]
    raise FedsealError(f"{subject} is damaged or altered: its {place[-1]} field is not valid.")


def load_request(path: Path) -> SignedRequest:
    request = read_document(SignedRequest, path, "request")
    if fault := request.fault():
        raise FedsealError(f"The request {path} is refused: {fault}. Ask for a new one.")
    return request


def key_from_hex(text: str, what: str) -> bytes:
    """32 bytes, as they were printed or typed in groups."""
    try:
        key = bytes.fromhex("".join(text.split()))
    except ValueError:
        key = b""
    if len(key) != 32:
        raise FedsealError(f"The {what} must be 64 hexadecimal digits.")
    return key


def keys_by_name(given: RecipientKeys) -> dict[str, frozenset[bytes]]:
    keys: dict[str, frozenset[bytes]] = {}
    for typed, texts in (given or {}).items():
        name = recipient_name(typed)
        own = as_list(texts)
        found = {key_from_hex(text, f"public key of '{name}'") for text in own}
        keys[name] = keys.get(name, frozenset()) | found
    return keys
