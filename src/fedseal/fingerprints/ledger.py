"""`copies`: who was sent which release, and when."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from fedseal.errors import FedsealError, nearest
from fedseal.fingerprints.deliveries import Delivery
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.recipients import recipient_name
from fedseal.formats.writing.destination import written_files
from fedseal.storage import File
from fedseal.wording import counted, stated_time


@dataclass(frozen=True)
class Ledger:
    """What a keeper has handed over. Iterating over it gives its deliveries."""

    keeper_key: str
    """The keeper's public key in hexadecimal, as a finding gives it."""
    deliveries: tuple[Delivery, ...]
    """Oldest first."""
    other_files: Mapping[str, Sequence[tuple[str, str]]]
    """By recipient, the path and SHA-256 of files that the record ties to no delivery.

    Before version 0.3, fedseal kept a recipient's files in one list for all releases.
    """

    def __iter__(self) -> Iterator[Delivery]:
        return iter(self.deliveries)

    def __len__(self) -> int:
        return len(self.deliveries)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values, as `fedseal copies --json` prints them."""
        return {
            "keeper_key": self.keeper_key,
            "deliveries": [delivery.to_dict() for delivery in self.deliveries],
            "other_files": {
                recipient: [{"path": path, "sha256": sha256} for path, sha256 in files]
                for recipient, files in self.other_files.items()
            },
        }

    def __str__(self) -> str:
        lines = [f"Keeper's public key: {self.keeper_key}", ""]
        for _, group in groupby(self, lambda d: (d.label, d.round, d.models, bool(d.files))):
            lines += [*_lines_of(list(group)), ""]
        for recipient, files in self.other_files.items():
            lines.append(f"Also written for {recipient}, in a delivery that is not recorded:")
            lines += [*(f"    {sha256}  {path}" for path, sha256 in files), ""]
        recipients = counted(len({delivery.recipient for delivery in self}), "recipient")
        return "\n".join(
            [*lines, f"{counted(len(self), 'delivery', 'deliveries')} to {recipients}."]
        )


def copies(keys: File, to: str | None = None) -> Ledger:
    """Lists every delivery that a keeper has made, re-sends included.

    Args:
        keys: The keeper's folder, or a run that has one.
        to: Lists only the deliveries to this recipient.

    Returns:
        The deliveries, each with its recipient, label, time and hashes.

    Raises:
        FedsealError: The folder is no keeper's or is damaged, or it knows no such recipient.
    """
    if (folder := find_keeper(keys)) is None:
        raise FedsealError(f"{keys} holds no fingerprints. Give the folder that `issue` kept.")
    keeper = KeeperFolder(folder)
    deliveries, written = keeper.deliveries, written_files(folder)
    if to is not None:
        name = recipient_name(to)
        if name not in keeper.recipients:
            raise FedsealError(f"No copy went to '{name}'. {nearest(name, keeper.recipients)}")
        deliveries = [delivery for delivery in deliveries if delivery.recipient == name]
        written = {name: written.get(name, [])}
    return _with_written_files(keeper.public_key.hex(), deliveries, written)


def last_members(deliveries: Sequence[Delivery]) -> list[str]:
    """Everybody who was sent the newest release. Sending an older one again does not count."""
    first_of: dict[tuple[str, ...], Delivery] = {}
    for delivery in deliveries:
        first_of.setdefault(delivery.models, delivery)
    if not first_of:
        return []
    newest = list(first_of.values())[-1]
    return list(dict.fromkeys(d.recipient for d in deliveries if _is_same_release(d, newest)))


def _is_same_release(one: Delivery, other: Delivery) -> bool:
    """Personalised models differ, and share only their label or their federation's round."""
    if one.models == other.models:
        return True
    if one.label or other.label:
        return one.label == other.label
    return one.round == other.round and not one.files and not other.files


def _with_written_files(
    keeper_key: str, deliveries: Sequence[Delivery], written: Mapping[str, list[tuple[str, str]]]
) -> Ledger:
    """An undated delivery gets the files that can have been in no other."""
    completed, other_files = list(deliveries), {}
    places = defaultdict(list)
    for place, delivery in enumerate(deliveries):
        places[delivery.recipient].append(place)
    for recipient, files in written.items():
        own = [deliveries[place] for place in places[recipient]]
        unlisted = sorted(set(files) - {file for d in own for file in d.files.items()})
        is_only_one = len(own) == 1 and not own[0].time and len(dict(files)) == len(files)
        if unlisted and is_only_one:
            completed[places[recipient][0]] = replace(own[0], files=dict(unlisted))
        elif unlisted:
            other_files[recipient] = unlisted
    return Ledger(keeper_key, tuple(completed), other_files)


def _lines_of(release: list[Delivery]) -> Iterator[str]:
    first = release[0]
    yield (
        f"Release “{first.label}” (round {first.round})" if first.label else f"Round {first.round}"
    )
    for sha256 in first.models:
        yield f"  Unmarked model {sha256}"
    for delivery in release:
        time = stated_time(delivery.time) if delivery.time else "time not recorded"
        remarks = ""
        if delivery.is_resend:
            remarks += ", sent again"
        if delivery.request:
            remarks += f", on its signed request {delivery.request}"
        yield f"  {time}  {delivery.recipient}{remarks}"
        for path, sha256 in delivery.files.items():
            yield f"    {sha256}  {path}"
