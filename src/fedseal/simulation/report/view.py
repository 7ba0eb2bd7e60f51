"""All that a report may know of a run. No key is in it."""

from dataclasses import dataclass, field
from typing import Any

from fedseal.watermarks.triggers import Trigger


@dataclass(frozen=True)
class RunView:
    """A finished run's results, read from its directory."""

    name: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    settings: str
    timing: dict[str, Any] | None = None
    attacks: dict[str, Any] | None = None
    true_triggers: dict[int, Trigger] = field(default_factory=dict)
    recovered_triggers: dict[int, Trigger] = field(default_factory=dict)

    def match_rates(self, malicious: bool) -> list[tuple[int, float]]:
        """The round and the slice's match rate, for each upload of one group of clients."""
        group = set(self.summary["malicious"])
        return [
            (line["round"], upload["match_rate"])
            for line in self.metrics
            for upload in line["uploads"]
            if upload["match_rate"] is not None and (upload["client"] in group) == malicious
        ]
