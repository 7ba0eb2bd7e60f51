"""A keeper's folder as it is read: the secret, who was sent what, and the unmarked models."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedseal.errors import FedsealError, first_line
from fedseal.evidence.keys import public_key
from fedseal.fingerprints.marking import Marking, model_hash, tensor_hashes
from fedseal.fingerprints.offsets import commitment, noise, recipient_secret
from fedseal.fingerprints.record import Entry, RecordFile
from fedseal.storage import as_path, read_json, require_known_version

SECRET_FILE, RECORD_FILE = "secret.json", "record.jsonl"


class StoredWeights(Mapping[str, Tensor]):
    """An unmarked model on disk, read one tensor at a time."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise FedsealError(
                f"The unmarked model {path} is missing or damaged ({first_line(error)}). "
                "Restore it from a copy."
            ) from None
        self._names = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass
class IssuedModel:
    """One unmarked model on record."""

    marking: Marking
    path: Path
    recipients: dict[str, int] = field(default_factory=dict)
    """For each recipient, the round in which it was first sent this model."""
    stored: bool = True
    """False once the disk budget has dropped its weights."""
    uploaded: bool = False
    """Whether an upload followed a copy of it, so that later models depend on its offsets."""

    def weights(self) -> Mapping[str, Tensor]:
        """The unmarked weights, checked against their hash."""
        weights = StoredWeights(self.path)
        if model_hash(tensor_hashes(weights)) != self.marking.sha256:
            raise FedsealError(
                f"The unmarked model {self.path} is damaged: it does not match its hash. "
                "Restore it from a copy."
            )
        return weights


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
        self.record = RecordFile(self.path / RECORD_FILE)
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
        return sorted({name for model in self.models.values() for name in model.recipients})

    def secret_of(self, recipient: str) -> bytes:
        return recipient_secret(self.secret, recipient)

    def commitments(self) -> dict[str, str]:
        """For each recipient, a hash that binds its name to its secret and can be published."""
        return {name: commitment(name, self.secret_of(name)) for name in self.recipients}

    def model_path(self, sha256: str) -> Path:
        return self.path / "models" / f"{sha256}.safetensors"

    def z_scores(self, model: IssuedModel, direction: Mapping[str, Tensor]) -> dict[str, float]:
        """`<direction, noise> / |direction|` for each recipient, over tensors that have an offset.

        It is standard normal for any recipient whose copy played no part in making `direction`.
        """
        products = dict.fromkeys(model.recipients, 0.0)
        squares = 0.0
        for name in sorted(model.marking.scales.keys() & direction.keys()):
            values = direction[name].detach().to("cpu", torch.float64).reshape(-1)
            squares += float(values @ values)
            for recipient in products:
                own = noise(self.secret_of(recipient), model.marking.id, name, len(values))
                products[recipient] += float(values @ own.double())
        if not squares < float("inf"):
            raise FedsealError("The suspect's difference from the model holds NaN or infinity.")
        return {name: total / squares**0.5 if squares else 0.0 for name, total in products.items()}

    def refresh(self) -> None:
        for entry in self.record.new_entries():
            match entry["event"]:
                case "created":
                    require_known_version(entry["version"], f"The record {self.record.path}")
                    self._keeper, self.repeatable = entry["keeper"], entry["repeatable"]
                case "settings":
                    self.settings |= entry["settings"]
                case "stored":
                    marking = Marking(entry["sha256"], entry["scales"], entry["ties"])
                    model = IssuedModel(marking, self.model_path(marking.sha256))
                    self.models.setdefault(marking.id, model).stored = True
                case "issued":
                    self.models[entry["model"]].recipients.setdefault(entry["to"], entry["round"])
                case "uploaded":
                    self.models[entry["model"]].uploaded = True
                case "dropped":
                    for model in self.models.values():
                        model.stored &= model.marking.sha256 != entry["sha256"]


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
