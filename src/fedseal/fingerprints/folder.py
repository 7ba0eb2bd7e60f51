"""A keeper's folder as it is read: the secret, who was sent what, and the unmarked models."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.fingerprints.cost import Cost
from fedseal.fingerprints.deliveries import Delivery
from fedseal.fingerprints.inherited import InheritedOffset
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import commitment, recipient_secret
from fedseal.fingerprints.recipients import KnownNames
from fedseal.fingerprints.record import Entry, RecordFile
from fedseal.fingerprints.stored_models import open_checked, open_unchecked, pieces_path
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.migrations.keepers import current_entry
from fedseal.registry.keys import public_key
from fedseal.storage import as_path, read_json, require_known_version

SECRET_FILE, RECORD_FILE = "secret.json", "record.jsonl"
RECORD_VERSION = 4


@dataclass
class IssuedModel:
    """One unmarked model on record."""

    marking: Marking
    path: Path
    recipients: dict[str, int] = field(default_factory=dict)
    """For each recipient, the round in which it was first sent this model."""
    stored: bool = True
    """False once the disk budget has dropped its weights."""
    restored: set[str] = field(default_factory=set)
    """The recipients whose uploads were restored against it."""
    has_current_settings: bool = True
    """Whether the keeper's strength is still the one with which it was marked."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """For each recipient whose copy was measured, what it costs."""

    def inherited_share(self, recipient: str) -> float:
        return self.costs[recipient].inherited if recipient in self.costs else 0.0

    def unchecked_weights(self) -> LazyWeights:
        return open_unchecked(self.path)

    def weights(self) -> LazyWeights:
        """The unmarked weights, checked against their hash."""
        return open_checked(self.path, self.marking.sha256)[0]


class KeeperFolder:
    """What a `Fingerprinter` has stored. Reading changes nothing on disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.secret = read_secret(self.path)
        self.repeatable = False
        """Whether the secret was chosen for a repeatable experiment, and so proves nothing."""
        self.settings: Entry = {}
        self.models: dict[str, IssuedModel] = {}
        """By the id of their marking, oldest first."""
        self.deliveries: list[Delivery] = []
        """Oldest first."""
        self.known = KnownNames()
        self._delivered: set[tuple[str, str]] = set()
        self.labels: dict[tuple[str, ...], str] = {}
        """The last label of each release, by the hashes of its models."""
        self.record = RecordFile(self.path / RECORD_FILE)
        self.awaiting_aggregate: set[str] = set()
        """The recipients of each model whose uploads came back after the last one was stored."""
        self.version = 0
        self._keeper = ""
        self.refresh()
        if not self._keeper:
            raise FedsealError(f"The record {self.record.path} is damaged: it has no first line.")
        if self._keeper != self.public_key.hex():
            raise _wrong_secret(self.path)

    @property
    def public_key(self) -> bytes:
        """The public commitment to the secret, which a registry can hold."""
        return public_key(self.secret)

    @property
    def recipients(self) -> list[str]:
        return sorted(self.known.names)

    def secret_of(self, recipient: str) -> bytes:
        return recipient_secret(self.secret, recipient)

    def secrets_of(self, recipients: Iterable[str]) -> dict[str, bytes]:
        return {name: self.secret_of(name) for name in recipients}

    def commitments(self) -> dict[str, str]:
        """For each recipient, a hash that binds its name to its secret and can be published."""
        return {name: commitment(name, self.secret_of(name)) for name in self.recipients}

    def model_path(self, sha256: str) -> Path:
        return self.path / "models" / f"{sha256}.safetensors"

    def hashed_whole(self) -> set[str]:
        """The hashes of the models, on record or beside it, whose pieces have no hashes."""
        paths = {
            *self.path.glob("models/[!.]*.safetensors"),
            *(m.path for m in self.models.values()),
        }
        return {path.stem for path in paths if not pieces_path(path).exists()}

    def refresh(self) -> None:
        for line in self.record.new_entries():
            entry = current_entry(line, lambda marking: self.models[marking].marking.sha256)
            match entry["event"]:
                case "created":
                    self.version = entry["version"]
                    subject = f"The record {self.record.path}"
                    require_known_version(self.version, subject, RECORD_VERSION)
                    self._keeper, self.repeatable = entry["keeper"], entry["repeatable"]
                case "settings":
                    self.settings |= entry["settings"]
                    for model in self.models.values():
                        model.has_current_settings &= "strength" not in entry["settings"]
                case "stored":
                    marking = _marking_in(entry)
                    model = IssuedModel(marking, self.model_path(marking.sha256))
                    self.models.setdefault(marking.id, model).stored = True
                    self.awaiting_aggregate.clear()
                case "measured":
                    self.models[entry["marking"]].costs[entry["to"]] = Cost(**entry["cost"])
                case "issued":
                    self._note_copy(entry["marking"], entry["to"], entry["round"])
                case "delivered":
                    self._note_delivery(entry)
                case "uploaded":
                    model = self.models[entry["marking"]]
                    model.restored.update(entry.get("senders", model.recipients))
                    self.awaiting_aggregate.update(model.recipients)
                case "dropped":
                    for model in self.models.values():
                        model.stored &= model.marking.sha256 != entry["sha256"]

    def _note_copy(self, marking: str, recipient: str, round: int) -> None:
        self.models[marking].recipients.setdefault(recipient, round)
        self.known.add(recipient)

    def _note_delivery(self, entry: Entry) -> None:
        copies = {(marking, entry["to"]) for marking in entry["markings"]}
        delivery = Delivery.of(entry, is_resend=copies <= self._delivered)
        self.deliveries.append(delivery)
        self._delivered |= copies
        if delivery.label:
            self.labels[delivery.models] = delivery.label
        for marking in delivery.markings:
            self._note_copy(marking, delivery.recipient, delivery.round)


def _marking_in(entry: Entry) -> Marking:
    offset = InheritedOffset.model_validate(entry["inherited"]) if "inherited" in entry else None
    return Marking(
        entry["sha256"],
        entry["scales"],
        entry["ties"],
        frozenset(entry.get("relative", ())),
        entry.get("strength"),
        entry.get("parcel", 0),
        offset.sha256 if offset else None,
        offset,
    )


def read_secret(folder: Path) -> bytes:
    stored = read_json(folder / SECRET_FILE, "fingerprint secret", 1 << 20, format="fedseal-keeper")
    try:
        return bytes.fromhex(stored["secret"])
    except (KeyError, TypeError, ValueError):
        raise _wrong_secret(folder) from None


def _wrong_secret(folder: Path) -> FedsealError:
    return FedsealError(
        f"{folder / SECRET_FILE} is damaged, or belongs to another record. Restore it from a copy."
    )


def find_keeper(keys: str | os.PathLike[str]) -> Path | None:
    """The keeper's folder, given itself, a run's `keys` or the run."""
    for path in (as_path(keys), Path(keys, "fingerprints"), Path(keys, "keys", "fingerprints")):
        if (path / RECORD_FILE).exists() or (path / SECRET_FILE).exists():
            return path
    return None
