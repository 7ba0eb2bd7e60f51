"""Sanitizer's keys. The server makes them all before training, and adds the triggers after it."""

from fedseal.evidence.keys import Key, Secrets, public_key
from fedseal.marks.challenge import Challenge
from fedseal.marks.expansion import derive_secret
from fedseal.models.build import Normalisation
from fedseal.schemes.sanitizer.settings import SanitizerSettings

CELLS = 8


def make_keys(
    secrets: Secrets,
    clients: int,
    shape: tuple[int, ...],
    classes: int,
    settings: SanitizerSettings,
    normalisation: Normalisation | None = None,
) -> tuple[Key, list[Key]]:
    """The server's key, which has a challenge of its own, and the clients'."""
    channels, height, width = shape
    server_secret, research = secrets.recall(None)
    federation = public_key(server_secret)

    def key(client: int | None, secret: bytes) -> Key:
        challenge = Challenge(
            secret=derive_secret(secret, "challenge"),
            shape=(channels, height, width),
            classes=classes,
            count=settings.challenge,
            cells=min(CELLS, height, width),
            solid_environment=settings.relearning == "paper",
            normalisation=normalisation,
        )
        return Key(
            scheme="sanitizer",
            client=client,
            secret=secret,
            federation=federation,
            research=research,
            challenge=challenge,
        )

    return key(None, server_secret), [key(client, secrets.of(client)) for client in range(clients)]
