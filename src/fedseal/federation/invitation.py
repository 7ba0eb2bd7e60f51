"""What a server tells one client before training, and the client's answer."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fedseal.errors import FedsealError
from fedseal.migrations.invitations import scheme_of, upgrade_invitation
from fedseal.records import Bytes32, Record
from fedseal.registry.commitments import Commitment
from fedseal.settings import Settings
from fedseal.watermarks.weight_mark import WeightMark


class Invitation(Record):
    """A client's number, its slice, and the federation's terms. It is for that client alone."""

    federation: Bytes32
    client: int
    slice: WeightMark | None = None
    scheme: str
    settings: dict[str, Any]
    head: tuple[str, ...]
    frozen_digest: str | None = None
    """Of the tensors that never train, and so are not sent."""
    wants_samples: bool = False
    """Whether the server weights uploads by their sample counts."""
    key_digest: str | None = None
    """Of the key that the registry lists for this client, if there is one."""
    replaces_key: bool = False


class Acceptance(Record):
    """A client's answer to its invitation."""

    client: int
    commitment: Commitment | None = None
    needs_frozen: bool = False


def invited_scheme(content: bytes) -> str:
    """The name of the scheme that an invitation is for."""
    return scheme_of(_fields_in(content))


def read_invitation(
    content: bytes, settings: Settings, head: Sequence[str] | None, last_weight: Callable[[], str]
) -> Invitation:
    """An invitation of any release. The other arguments are the client's, for an old one."""
    own = settings.model_dump(mode="json", exclude_none=True)
    fields = upgrade_invitation(_fields_in(content), own, head, last_weight)
    return Invitation.from_bytes(json.dumps(fields).encode())


def _fields_in(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError):
        raise FedsealError("The invitation is damaged, or is something else.") from None
