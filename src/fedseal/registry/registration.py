"""What a registry, and a digest that was published earlier, say about a key's age."""

from dataclasses import dataclass

from fedseal.errors import CannotCheck
from fedseal.registry.membership import Standing
from fedseal.registry.registry import Registry


def position_of(digest: str, registry: Registry | None) -> int:
    """How many of the registry's entries a digest covers. It may be typed in groups."""
    typed = "".join(digest.lower().split())
    if registry is None or typed not in registry.digests:
        raise CannotCheck("No registry with that digest was given. Use the one that was published.")
    return registry.digests.index(typed)


@dataclass(frozen=True)
class Registration:
    """A key's place in a registry.

    Attributes:
        committed: Whether the registry holds the key, under the published digest if one was given.
        registry_digest: The digest that was given, or else the registry's latest.
        institution: The name that the registry gives to the owner of a committed key.
        remarks: When the key was added and what became of it, as sentences.
    """

    committed: bool
    registry_digest: str
    institution: str | None = None
    remarks: tuple[str, ...] = ()


def registration_in(
    registry: Registry, standing: Standing | None, published: int | None
) -> Registration:
    """`published` is the position of the digest that the checker knows from elsewhere."""
    digest = registry.digest if published is None else registry.digests[published]
    if standing is None:
        return Registration(False, digest)
    if published is not None and standing.position > published:  # it could have been made today
        remark = (
            f"The key was added in entry {standing.position}, after the digest that was given. If "
            "a later digest was published before the suspect appeared, give that one."
        )
        return Registration(False, digest, remarks=(remark,))
    members, client = registry.members, standing.commitment.client
    if published is None:
        said = ["The key is committed in the registry that was given."]
    else:
        said = [f"The key is committed under the published digest {digest}."]
    if standing.position:
        said.append(f"It was added in entry {standing.position}, after the registry was founded.")
    if not members.current[client].is_same_key(standing.commitment):
        said.append("A later entry gives its owner another key, so this one may have been lost.")
    if members.has_left(client):
        said.append("Its owner has since left the federation.")
    return Registration(True, digest, members.names.get(client), (" ".join(said),))
