"""A keeper's folder as it is written. Several processes may share one."""

import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedseal.errors import FedsealError
from fedseal.expansion import SECRET_BYTES
from fedseal.fingerprints.folder import (
    RECORD_FILE,
    RECORD_VERSION,
    SECRET_FILE,
    IssuedModel,
    KeeperFolder,
    read_secret,
)
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.record import Entry, line_of
from fedseal.models.weights import Weights
from fedseal.registry.keys import public_key
from fedseal.storage import FORMAT_VERSION, tensors_to_bytes, write_atomically, write_document

log = logging.getLogger("fedseal")


class WritableFolder(KeeperFolder):
    """Creates the folder if it is new. `add` and `store` are called inside `locked`."""

    def __init__(self, path: Path, secret: bytes | None) -> None:
        self._lock = FileLock(path / ".lock")
        with _holding(self._lock, path):
            _create(path, secret)
            super().__init__(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with _holding(self._lock, self.path):
            self.refresh()
            yield

    def catch_up(self) -> None:
        with _holding(self._lock, self.path):
            self.refresh()

    def add(self, **entry: object) -> None:
        self.record.append(entry)
        self.refresh()

    def change_settings(self, **given: float | None) -> None:
        with self.locked():
            changed = {n: v for n, v in given.items() if v not in (None, self.settings.get(n))}
            if changed:
                self.add(event="settings", settings=changed)

    def store(self, weights: Weights, marking: Marking) -> IssuedModel:
        path, budget = self.model_path(marking.sha256), self.settings.get("budget_mb", math.inf)
        on_record = marking.id in self.models and self.models[marking.id].stored
        if not (on_record and path.exists()):
            content = tensors_to_bytes(weights, {})
            if len(content) > budget * 1e6:
                raise FedsealError(
                    f"The model takes {len(content) / 1e6:.3g} MB, and the disk budget is "
                    f"{budget:g} MB. Raise it: tracing needs the model."
                )
            write_atomically(path, content, secret=True)
        if not on_record:
            if self.version < RECORD_VERSION:  # so that an older fedseal asks to be upgraded
                self.add(**_heading(self.secret, self.repeatable))
            self.add(
                event="stored",
                sha256=marking.sha256,
                scales=marking.scales,
                ties=marking.ties,
                relative=sorted(marking.relative),
            )
            self._keep_within(budget * 1e6, path)
        return self.models[marking.id]

    def _keep_within(self, budget: float, newest: Path) -> None:
        """The oldest go first, because testing a round safely needs the models that followed it."""
        paths = dict.fromkeys(model.path for model in self.models.values() if model.path.exists())
        used = sum(path.stat().st_size for path in paths)
        for path in paths:
            if used > budget and path != newest:
                used -= path.stat().st_size
                self.add(event="dropped", sha256=path.stem)
                path.unlink()
                log.info("The disk budget dropped the oldest model: its copies cannot be traced.")


@contextmanager
def _holding(lock: FileLock, folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock.acquire()
    except OSError as error:
        raise FedsealError(f"Cannot write in {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def _create(folder: Path, secret: bytes | None) -> None:
    if (folder / RECORD_FILE).exists():
        return
    if not (folder / SECRET_FILE).exists():
        new = secret or secrets.token_bytes(SECRET_BYTES)
        content = {"format": "fedseal-keeper", "version": FORMAT_VERSION, "secret": new.hex()}
        write_document(folder / SECRET_FILE, content, secret=True)
    elif (folder / "models").exists():
        return  # the record has gone missing, and reading the folder says so
    heading = _heading(read_secret(folder), repeatable=secret is not None)
    write_atomically(folder / RECORD_FILE, line_of(heading))


def _heading(secret: bytes, repeatable: bool) -> Entry:
    keeper = public_key(secret).hex()
    return {
        "event": "created",
        "version": RECORD_VERSION,
        "keeper": keeper,
        "repeatable": repeatable,
    }
