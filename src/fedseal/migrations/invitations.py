"""A client's invitation. The first release sent only `federation`, `client` and `slice`."""

from collections.abc import Callable, Sequence
from typing import Any

from fedseal.migrations.heads import first_release_head


def scheme_of(invitation: dict[str, Any]) -> str:
    """The first release invited clients only to RobWE."""
    return invitation.get("scheme", "robwe")


def upgrade_invitation(
    invitation: dict[str, Any],
    own_settings: dict[str, Any],
    own_head: Sequence[str] | None,
    last_weight: Callable[[], str],
) -> dict[str, Any]:
    """The terms that an old invitation does not state are the client's own, as they were then."""
    if "scheme" in invitation:
        return invitation
    head = first_release_head(last_weight()) if own_head is None else own_head
    return invitation | {"scheme": scheme_of(invitation), "settings": own_settings, "head": head}
