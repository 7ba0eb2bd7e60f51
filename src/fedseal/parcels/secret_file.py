"""What a recipient keeps of a request: its secret, and what has been done with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import Field

from fedseal.errors import FedsealError
from fedseal.parcels.documents import MAX_DISCLOSURES, DeliveryNote, SignedRequest, read_document
from fedseal.parcels.protocol import Choice
from fedseal.records import Bytes32, Record
from fedseal.storage import write_document


class Secret(Record):
    """Whoever reads it can make a leak that is proved against its owner."""

    format: Literal["fedseal-secret"] = "fedseal-secret"
    version: Literal[1] = 1
    secret: Bytes32
    """The seed of the bits and their scalars."""
    signing_secret: Bytes32 | None = None
    """Absent if a federation's key signed the request."""
    request: SignedRequest
    note: DeliveryNote | None = None
    """That of the one parcel which was tried, whether or not it opened."""
    disclosed: tuple[str, ...] = Field(default=(), max_length=MAX_DISCLOSURES)
    """The readings that were answered."""

    @property
    def choice(self) -> Choice:
        return Choice.of(self.secret)

    def save(self, path: Path) -> None:
        write_document(path.resolve(), self.plain(), secret=True)


def load_secret(path: Path) -> Secret:
    secret = read_document(Secret, path, "secret")
    request = secret.request
    if secret.choice.scalar_sum != request.scalar_sum or not request.is_signed_by(
        request.terms.public_key
    ):
        raise FedsealError(f"The secret {path} is damaged. Restore it from a copy.")
    return secret


@contextmanager
def holding(path: Path) -> Iterator[Secret]:
    """The secret under a lock, so that two processes cannot each try a parcel with it."""
    load_secret(path)  # so that no lock is left beside a file that is none
    lock = FileLock(path.resolve().with_name(f".{path.resolve().name}.lock"))
    try:
        lock.acquire()
    except OSError as error:
        raise FedsealError(
            f"Cannot write beside {path}: {error.strerror}. The secret records what is done with "
            "it, so move it to a folder that you can write in."
        ) from None
    try:
        yield load_secret(path)
    finally:
        lock.release()
