"""`Delivery`: one handing over of a copy, as the keeper's record holds it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Self

from fedseal.fingerprints.record import Entry


@dataclass(frozen=True)
class Delivery:
    """One handing over of a copy to a recipient. Sending it again is another delivery."""

    recipient: str
    """The name to which the copy was issued."""
    label: str | None
    """The name of the release, if it was given one."""
    round: int
    """The federation's round, or else the model's place in the record."""
    time: datetime | None
    """By the keeper's clock. None in a repeatable experiment, and from before fedseal 0.3."""
    models: tuple[str, ...]
    """The hash of each unmarked model in the copy. Its file in the keeper has that name."""
    markings: tuple[str, ...]
    """For each of those, the hash of how it was marked. A trace gives it as `model_id`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file, by its path in the copy. Empty if tensors were handed over."""
    is_resend: bool = False
    """Whether the recipient had been sent the same copy before."""
    request: str | None = None
    """The hash of the request that the delivery answers, if any. It is not that of its file."""

    @classmethod
    def of(cls, entry: Entry, is_resend: bool) -> Self:
        return cls(
            recipient=entry["to"],
            label=entry.get("label"),
            round=entry["round"],
            time=datetime.fromisoformat(entry["time"]) if "time" in entry else None,
            models=tuple(entry["models"]),
            markings=tuple(entry["markings"]),
            files=entry.get("files", {}),
            is_resend=is_resend,
            request=entry.get("request"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values, as `fedseal copies --json` prints them."""
        return asdict(self) | {"time": self.time.isoformat() if self.time else None}
