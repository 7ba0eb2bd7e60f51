"""A party's key, and its file."""

import hashlib
import os
import secrets
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from fedseal import expansion
from fedseal.errors import FedsealError
from fedseal.records import Bytes32, canonical
from fedseal.storage import as_path, read_json, write_document
from fedseal.watermarks.evidence import Evidence

MAX_KEY_BYTES = 16 << 20


class Key(Evidence):
    """A party's evidence, and the secret with which it signs."""

    secret: Bytes32

    def digest(self) -> bytes:
        return hashlib.sha256(canonical(self.committed_content()).encode()).digest()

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
    path = as_path(source)
    content = read_json(path, "key", MAX_KEY_BYTES, format="fedseal-key")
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
    except FedsealError as error:
        raise FedsealError(f"The key {path} is damaged. {error}") from None


def store_key(key: Key, file: Path) -> None:
    """One that is there already may have been completed since, and stays."""
    if not file.exists() or load_key(file).digest() != key.digest():
        key.save(file)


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
            return secrets.token_bytes(expansion.SECRET_BYTES), False
        return expansion.derive_secret(bytes(32), f"research/{self._seed}/{client}"), True


def bare_server_key(scheme: str, secrets: Secrets) -> Key:
    """For a server that signs the registry and has no mark of its own."""
    secret = secrets.of(None)
    return Key(
        scheme=scheme, secret=secret, federation=public_key(secret), research=secrets.research
    )
