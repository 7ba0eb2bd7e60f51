"""A keeper's folder as it is written. Several processes may share one."""

import logging
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from fedseal.errors import FedsealError
from fedseal.expansion import SECRET_BYTES
from fedseal.fingerprints.cost import Cost
from fedseal.fingerprints.digests import Digests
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
from fedseal.fingerprints.stored_models import pieces_path, store_model
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.registry.keys import public_key
from fedseal.storage import FORMAT_VERSION, write_atomically, write_document

log = logging.getLogger("fedseal")


class WritableFolder(KeeperFolder):
    """Creates the folder if it is new. Whatever adds or stores is called inside `locked`."""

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
        if self.version < RECORD_VERSION:  # so that an older fedseal asks to be upgraded
            self.record.append(_heading(self.secret, self.repeatable))
            self.refresh()
        self.record.append({name: value for name, value in entry.items() if value is not None})
        self.refresh()

    def add_copy(self, model: IssuedModel, recipient: str) -> None:
        """Has the recipient tested for this model, before any file of its copy is written."""
        if recipient not in model.recipients:
            self.add(event="issued", **_names_of(model), to=recipient, round=self._place_of(model))

    def add_cost(self, model: IssuedModel, recipient: str, cost: Cost) -> None:
        self.add(event="measured", **_names_of(model), to=recipient, cost=asdict(cost))

    def add_delivery(
        self,
        models: Sequence[IssuedModel],
        recipient: str,
        *,
        round: int | None = None,
        label: str | None = None,
        files: Mapping[str, str] | None = None,
        request: str | None = None,
    ) -> None:
        """Puts a delivery in the ledger. Without a label, it keeps the same models' last."""
        # An experiment's files are the same on every rerun, even on one that was interrupted.
        must_repeat = self.repeatable and files is None
        if must_repeat and all(recipient in model.recipients for model in models):
            return
        if round is None:
            round = models[0].recipients.get(recipient, self._place_of(models[0]))
        hashes = tuple(model.marking.sha256 for model in models)
        self.add(
            event="delivered",
            to=recipient,
            label=label or self.labels.get(hashes),
            round=int(round),
            time=None if must_repeat else datetime.now(UTC).isoformat(timespec="seconds"),
            models=hashes,
            markings=[model.marking.id for model in models],
            files=files,
            request=request,
        )

    def add_upload(self, model: IssuedModel, sender: str) -> None:
        if sender not in model.restored:
            self.add(event="uploaded", **_names_of(model), senders=[sender])

    def _place_of(self, model: IssuedModel) -> int:
        return list(self.models).index(model.marking.id) + 1

    def change_settings(self, **given: float | None) -> None:
        with self.locked():
            changed = {n: v for n, v in given.items() if v not in (None, self.settings.get(n))}
            if changed:
                self.add(event="settings", settings=changed)

    def store(self, weights: LazyWeights, digests: Digests, marking: Marking) -> IssuedModel:
        path, budget = self.model_path(marking.sha256), self.settings.get("budget_mb", math.inf)
        on_record = marking.id in self.models and self.models[marking.id].stored
        if not (on_record and path.exists()):
            if weights.nbytes > budget * 1e6:
                raise FedsealError(
                    f"The model takes {weights.nbytes / 1e6:.3g} MB, and the disk budget is "
                    f"{budget:g} MB. Raise it: tracing needs the model."
                )
            store_model(path, weights, digests)
        if not on_record:
            self.add(
                event="stored",
                sha256=marking.sha256,
                scales=marking.scales,
                ties=marking.ties,
                relative=sorted(marking.relative),
                strength=marking.strength,
                parcel=marking.parcel or None,
                inherited=marking.inherited_offset.plain() if marking.inherited_offset else None,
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
                pieces_path(path).unlink(missing_ok=True)
                log.info("The disk budget dropped the oldest model: its copies cannot be traced.")


def _names_of(model: IssuedModel) -> dict[str, str]:
    return {"model": model.marking.sha256, "marking": model.marking.id}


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
