"""A claim and its file. The file comes from an opponent, so nothing in it is believed or run.

A claim is JSON. One that needs a model is a safetensors file, with that JSON in its header.
"""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError
from safetensors import SafetensorError

from fedseal.disputes.account import Account
from fedseal.disputes.grounds import SHA256, Models
from fedseal.disputes.key_grounds import KeyGrounds
from fedseal.disputes.leak_grounds import LeakGrounds
from fedseal.disputes.particulars import Particulars
from fedseal.errors import CannotCheck, FedsealError, first_line
from fedseal.formats.files.safetensors_file import open_tensors, write_tensors
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.progress import stage
from fedseal.records import Blob, Bytes32, Record, canonical
from fedseal.registry.commitments import is_signed
from fedseal.registry.entries import printable
from fedseal.registry.keys import signing_key
from fedseal.registry.registry import Registry
from fedseal.storage import (
    atomic_file,
    metadata_of,
    read_bytes,
    require_known_version,
    write_document,
)

MAX_TEXT_BYTES = 32 << 20
MAX_FILE_BYTES = 64 << 30
MAX_VALUES = 500_000
_LENGTH_BYTES = 8
_NEWEST_VERSION = 5
Version = Literal[1, 2, 3, 4, 5]
Text = Annotated[str, Field(max_length=4096)]


class Claim(Record):
    """What an arbiter needs to repeat a check, signed by the claimant."""

    format: Literal["fedseal-claim"] = "fedseal-claim"
    version: Version = 1
    """A claim about fingerprints has a history from version 2. Version 3 has statements,
    version 4 is tested on a sample of a large model, and version 5 has the markings of parcels
    and of offsets that students inherit."""
    claimant: Bytes32
    """Its public key."""
    made: Text
    """The date by the claimant's own clock, which proves nothing."""
    suspect: Text
    suspect_sha256: str | None = Field(default=None, pattern=SHA256)
    model: Text | None = None
    """The architecture. Only the name of a built-in one is obeyed."""
    grounds: KeyGrounds | LeakGrounds = Field(discriminator="kind")
    registry: Registry | None = None
    particulars: Particulars | None = None
    account: Account | None = None
    signature: Blob = b""

    def _statement(self) -> bytes:
        return f"fedseal claim {canonical(self.plain({'signature'}))}".encode()

    def signed(self, secret: bytes) -> Self:
        return self.model_copy(update={"signature": signing_key(secret).sign(self._statement())})

    def is_intact(self) -> bool:
        return is_signed(self.claimant, self._statement(), self.signature)

    def save(self, path: Path, models: Models) -> None:
        text = json.dumps(self.plain(), indent=0).encode()
        if len(text) > MAX_TEXT_BYTES or _values_in(text) > MAX_VALUES:
            raise FedsealError("The registry is too large for a claim. Leave --registry out.")
        if not models:
            return write_document(path, self.plain(), secret=True)
        entries = {
            f"{digest}/{name}": entry
            for digest, own in models.items()
            for name, entry in LazyWeights.of(own).entries.items()
        }
        if LazyWeights(entries).nbytes + MAX_TEXT_BYTES > MAX_FILE_BYTES:
            raise FedsealError(
                f"This claim needs its unmarked models whole, and they are past a claim's limit of "
                f"{MAX_FILE_BYTES >> 30} GB. Claim the weights of a less altered form of the leak."
            )
        writing = stage("Writing the claim (million weights)", LazyWeights(entries).size)
        with writing, atomic_file(path, secret=True) as file:
            return write_tensors(file, entries, metadata_of(self.plain()))


def load_claim(path: Path) -> tuple[Claim, Models]:
    """The claim and its models, once every signature and hash in it has been checked."""
    text, tensors = _read(path)
    claim = _parse(text, path)
    if not claim.is_intact():
        raise FedsealError(f"The claim {path} was altered: its signature does not match.")
    if claim.registry:
        claim.registry.require_intact(f"The registry in the claim {path}")
    wanted = claim.grounds.attached()
    stored = {digest: tensors.under(f"{digest}/") for digest in wanted}
    altered = FedsealError(f"The claim {path} was altered: a model in it does not match its hash.")
    if sum(map(len, stored.values())) != len(tensors):
        raise altered
    try:
        models = {digest: claim.grounds.opened(own, digest) for digest, own in stored.items()}
    except (ValueError, KeyError, CannotCheck):
        raise altered from None
    except (SafetensorError, RuntimeError, TypeError) as error:
        raise _not_a_claim(path, first_line(error)) from None
    return claim, models


def is_claim(path: Path) -> bool:
    try:
        _parse(_read(path)[0], path)
    except FedsealError:
        return False
    return True


def _read(path: Path) -> tuple[bytes, LazyWeights]:
    """The JSON, and the tensors if the file has any."""
    header = int.from_bytes(_start(path), "little")
    if not 0 < header <= MAX_TEXT_BYTES:  # no eight bytes of JSON text make so small a number
        return read_bytes(path, "claim", MAX_TEXT_BYTES), LazyWeights({})
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FedsealError(f"{path} is past a claim's limit of {MAX_FILE_BYTES >> 30} GB.")
    try:
        tensors, metadata = open_tensors(path)
    except (SafetensorError, OSError, RuntimeError) as error:
        raise _not_a_claim(path, first_line(error)) from None
    return metadata.get("fedseal", "{}").encode(), tensors


def _start(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # a pipe could not be read again for its hash
        raise FedsealError(f"{path} is not a claim: it is a folder, a pipe or a device.")
    try:
        with path.open("rb") as file:
            return file.read(_LENGTH_BYTES)
    except OSError as error:
        raise FedsealError(f"Cannot read the claim {path}: {error.strerror}.") from None


def _values_in(text: bytes) -> int:
    """An upper bound that needs no parsing."""
    return sum(map(text.count, (b",", b"[", b"{")))


def _parse(text: bytes, path: Path) -> Claim:
    if _values_in(text) > MAX_VALUES:
        raise _not_a_claim(path, f"it holds more than the limit of {MAX_VALUES} values")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise _not_a_claim(path, "it is not JSON text") from None
    if not isinstance(content, dict) or content.get("format") != "fedseal-claim":
        raise FedsealError(f"{path} is not a claim. `fedseal claim` makes one.")
    require_known_version(content.get("version"), f"The claim {path}", _NEWEST_VERSION)
    try:
        claim = Claim.model_validate(content)
        claim.to_bytes()  # refuses text that cannot be written again
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
        field = next((name for name in problem["loc"] if name in Claim.model_fields), "content")
        # pydantic's own messages may quote the file.
        cause = problem["msg"] if problem["type"] == "value_error" else problem["type"]
        raise _not_a_claim(path, f"{field}: {cause}") from None
    except (ValueError, OverflowError, FedsealError) as error:
        raise _not_a_claim(path, str(error).rstrip(".")[:300]) from None
    return claim


def _not_a_claim(path: Path, cause: str) -> FedsealError:
    return FedsealError(f"{path} is damaged, altered or not a claim: {printable(cause)}.")
