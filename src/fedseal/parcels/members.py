"""The key that a federation's registry holds for a recipient."""

from fedseal.registry.registry import Registry


def registered_key(registry: Registry, recipient: str) -> bytes | None:
    """That of the one member with this name, or of the one that is called client-N.

    Only a member's first key counts. The server alone signs a replacement, and could hold it.
    """
    members = registry.members
    named = [c for c in members.everyone if recipient in (members.names.get(c), f"client-{c}")]
    if len(named) != 1:
        return None
    return members.history[named[0]][0].commitment.public_key
