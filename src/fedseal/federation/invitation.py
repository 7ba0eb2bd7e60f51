"""What a server tells one client before training."""

from typing import Any

from fedseal.records import Bytes32, Record
from fedseal.watermarks.weight_mark import WeightMark


class Invitation(Record):
    """A client's number, its slice, and the terms of the federation. It is for that client alone.

    The first release sent only `federation`, `client` and `slice`.
    """

    federation: Bytes32
    client: int
    slice: WeightMark | None = None
    scheme: str | None = None
    settings: dict[str, Any] | None = None
    head: tuple[str, ...] | None = None
    frozen_digest: str | None = None
    """Of the tensors that never train, and so are not sent."""
    wants_samples: bool = False
    """Whether the server weights uploads by their sample counts."""
    key_digest: str | None = None
    """Of the key that the registry lists for this client, if there is one."""
    replaces_key: bool = False
