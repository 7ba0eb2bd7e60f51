"""What a registry, and a digest that was published earlier, say about a key's age."""

from dataclasses import dataclass, replace

from fedseal.errors import CannotCheck
from fedseal.registry.membership import Standing
from fedseal.registry.registry import Registry
from fedseal.verification.verdict import Verdict

AGE_UNPROVEN = (
    "The key's age is unproven: only a registry with a digest that was published earlier, or with "
    "a timestamp that `fedseal judge` accepts, shows that the key is older than the suspect."
)


def position_of(digest: str, registry: Registry | None) -> int:
    """How many of the registry's entries a digest covers. It may be typed in groups."""
    typed = "".join(digest.lower().split())
    if registry is None or typed not in registry.digests:
        raise CannotCheck("No registry with that digest was given. Use the one that was published.")
    return registry.digests.index(typed)


@dataclass(frozen=True)
class Registration:
    """A key's place in a registry."""

    registry: Registry
    standing: Standing | None
    published: int | None = None
    """The position of the digest that the checker knows from elsewhere."""

    @property
    def is_committed(self) -> bool:
        """A key that was appended after the published digest could have been made yesterday."""
        last = len(self.registry.digests) if self.published is None else self.published
        return self.standing is not None and self.standing.position <= last

    def remarks(self) -> list[str]:
        if self.standing is None:
            return []
        position, members = self.standing.position, self.registry.members
        client, digests = self.standing.commitment.client, self.registry.digests
        if not self.is_committed:
            return [
                f"The key was added in entry {position}, after the digest that was given. If a "
                "later digest was published before the suspect appeared, give that one."
            ]
        if self.published is None:
            said = ["The key is committed in the registry that was given."]
        else:
            said = [f"The key is committed under the published digest {digests[self.published]}."]
        if position:
            said.append(f"It was added in entry {position}, after the registry was founded.")
        if not members.current[client].is_same_key(self.standing.commitment):
            said.append(
                "A later entry gives its owner another key, so this one may have been lost."
            )
        if members.has_left(client):
            said.append("Its owner has since left the federation.")
        return [" ".join(said)]

    def applied_to(self, verdict: Verdict) -> Verdict:
        held = self.is_committed
        return replace(
            verdict,
            verified=verdict.verified and held,
            conclusive=verdict.conclusive and held,
            doubt=verdict.doubt if held else None,
            committed=held,
            institution=self.registry.members.names.get(verdict.client) if held else None,
            registry_digest=self.registry.digests[-1 if self.published is None else self.published],
            remarks=(*verdict.remarks, *self.remarks()),
        )
