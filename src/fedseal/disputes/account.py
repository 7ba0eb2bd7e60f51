"""The keeper's account of a leak: what it sent to the accused, and whom else it tested."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from fedseal.disputes.grounds import SHA256
from fedseal.fingerprints.deliveries import Delivery
from fedseal.fingerprints.ledger import copies
from fedseal.fingerprints.result import Trace
from fedseal.records import Record
from fedseal.wording import counted, stated_time

Text = Annotated[str, Field(max_length=4096)]
Number = Annotated[int, Field(ge=0, lt=1 << 32)]


class StatedDelivery(Record):
    """One set of files that an accused recipient was sent, once or more often."""

    recipient: Text
    label: Text | None = None
    round: Number
    time: Text | None = None
    """Of the first time that they were sent."""
    resends: Number = 0
    files: dict[Text, Annotated[str, Field(pattern=SHA256)]] = {}

    @classmethod
    def of(cls, alike: list[Delivery]) -> Self:
        first = alike[0]
        return cls(
            recipient=first.recipient,
            label=first.label,
            round=first.round,
            time=stated_time(first.time) if first.time else None,
            resends=len(alike) - 1,
            files=dict(first.files),
        )

    def holds(self, hashes: Collection[str]) -> bool:
        """Whether it has all of these files. A single match may be a file that everybody got."""
        return bool(hashes) and set(hashes) <= set(self.files.values())


class Account(Record):
    """It comes from the keeper's own record, and an arbiter cannot test it."""

    deliveries: tuple[StatedDelivery, ...]
    others_tested: Number
    """The recipients who were tested and are not accused."""
    others_traced: Number
    """Those of them whose fingerprints showed too."""

    @classmethod
    def of(cls, keeper: Path, found: Trace, accused: Collection[str]) -> Self:
        leaked = {leak.recipient: leak.model_id for leak in found.leaks}
        alike: dict[object, list[Delivery]] = {}
        for delivery in copies(keeper):
            if delivery.recipient in accused and leaked[delivery.recipient] in delivery.markings:
                key = delivery.recipient, tuple(delivery.files.items())
                alike.setdefault(key, []).append(delivery)
        return cls(
            deliveries=tuple(map(StatedDelivery.of, alike.values())),
            others_tested=found.keys_tried - len(accused),
            others_traced=len(leaked) - len(accused),
        )

    def deliveries_to(self, recipient: str) -> list[StatedDelivery]:
        return [delivery for delivery in self.deliveries if delivery.recipient == recipient]

    def on_others(self) -> str:
        if not self.others_tested:
            return "The claimant says that it tested no other recipient."
        others = counted(self.others_tested, "other recipient")
        tested = f"The claimant says that it also tested {others}"
        if self.others_traced:
            return (
                f"{tested}, and that the suspect was traced to {self.others_traced:,} of them too."
            )
        return f"{tested}, and that the suspect was traced to no other."

    def lines(self, accused: Collection[str]) -> Iterator[str]:
        for delivery in self.deliveries:
            if delivery.recipient in accused:
                what = f"the release “{delivery.label}”" if delivery.label else "its copy"
                when = f"at {delivery.time}" if delivery.time else "at a time that is not recorded"
                yield f"The claimant says that “{delivery.recipient}” was issued {what} {when}."
        yield self.on_others()
