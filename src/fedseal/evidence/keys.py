"""A party's key, and its file."""

import hashlib
import os
from pathlib import Path
from typing import Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field, ValidationError, model_validator

from fedseal.errors import FedsealError
from fedseal.marks import expansion
from fedseal.marks.challenge import Challenge, StoredTrigger
from fedseal.marks.placement import CommonMark
from fedseal.marks.record import Bytes32, Record, canonical
from fedseal.marks.weight_mark import WeightMark
from fedseal.settings import MAX_CLIENTS
from fedseal.storage import read_json, write_document

MAX_KEY_BYTES = 16 << 20


class Key(Record):
    format: Literal["fedseal-key"] = "fedseal-key"
    version: Literal[1] = 1
    scheme: str = Field(pattern=r"^[a-z0-9-]{1,40}$")
    client: int | None = Field(default=None, ge=0, lt=MAX_CLIENTS)
    """Absent in the server's key."""
    research: bool = False
    secret: Bytes32
    federation: Bytes32
    """The server's public key."""
    mark: WeightMark | None = None
    slice: WeightMark | None = None
    common: CommonMark | None = None
    challenge: Challenge | None = None
    trigger: StoredTrigger | None = None
    decoy: StoredTrigger | None = None
    """Another client's trigger, for the control."""

    @model_validator(mode="after")
    def _triggers_fit(self) -> Self:
        for stored in filter(None, (self.trigger, self.decoy)):
            if not (self.challenge and stored.fits(self.challenge.shape)):
                raise ValueError("a trigger does not fit the challenge's images")
        return self

    @property
    def owner(self) -> str:
        return "the server" if self.client is None else f"client {self.client}"

    def digest(self) -> bytes:
        """Covers all that decides a verdict. Triggers are found later, and decide nothing."""
        return hashlib.sha256(canonical(self.plain({"trigger", "decoy"})).encode()).digest()

    def save(self, path: Path) -> None:
        """Refuses to replace another key, which could never be made again."""
        if path.exists() and load_key(path).digest() != self.digest():
            raise FedsealError(
                f"{path} already holds another key, for another federation, model or settings. "
                "Choose a new folder."
            )
        content = self.plain()
        write_document(path, {**content, "checksum": _checksum(content)}, secret=True)


def _checksum(content: dict[str, object]) -> str:
    return hashlib.sha256(canonical(content).encode()).hexdigest()[:32]


def load_key(source: str | os.PathLike[str] | Key) -> Key:
    if isinstance(source, Key):
        return source
    path = Path(source)
    content = read_json(path, "key", MAX_KEY_BYTES)
    if content.get("format") != "fedseal-key" and "secret" not in content:
        raise FedsealError(f"{path} is not a fedseal key. Keys are in a run's keys/ folder.")
    if content.pop("checksum", None) != _checksum(content):
        raise FedsealError(
            f"The key {path} is damaged: its checksum does not match. Restore it from a copy."
        )
    try:
        return Key.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        field = next((name for name in problem["loc"] if name in Key.model_fields), "content")
        raise FedsealError(f"The key {path} is damaged: {field}: {problem['msg']}.") from None


def key_name(client: int | None) -> str:
    return "server.key" if client is None else f"client-{client}.key"


def signing_key(secret: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(expansion.derive_secret(secret, "signing"))


def public_key(secret: bytes) -> bytes:
    return signing_key(secret).public_key().public_bytes_raw()


class Secrets:
    """Hands out each party's secret: the one already stored in the folder, or else a new one."""

    def __init__(self, folder: Path | None, research_seed: int | None = None) -> None:
        self.folder, self._seed = folder, research_seed
        self.research = research_seed is not None

    def of(self, client: int | None) -> bytes:
        return self.recall(client)[0]

    def recall(self, client: int | None) -> tuple[bytes, bool]:
        """The secret, and whether it is a research one."""
        if self.folder and (path := self.folder / key_name(client)).exists():
            stored = load_key(path)
            return stored.secret, stored.research
        if self._seed is None:
            return os.urandom(expansion.SECRET_BYTES), False
        return expansion.derive_secret(bytes(32), f"research/{self._seed}/{client}"), True


def bare_server_key(scheme: str, secrets: Secrets) -> Key:
    """For a server that signs the registry and has no mark of its own."""
    secret = secrets.of(None)
    return Key(
        scheme=scheme, secret=secret, federation=public_key(secret), research=secrets.research
    )
