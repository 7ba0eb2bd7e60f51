"""Sanitizer's keys. The server makes them all before training, and adds the triggers after it."""

from fedseal.evidence.keys import Key, public_key
from fedseal.marks.challenge import Challenge
from fedseal.marks.expansion import derive
from fedseal.models.build import Normalisation
from fedseal.schemes.sanitizer.settings import SanitizerSettings

CELLS = 8


def make_key(
    secret: bytes,
    client: int | None,
    server_secret: bytes,
    shape: tuple[int, ...],
    classes: int,
    settings: SanitizerSettings,
    research: bool = False,
    normalisation: Normalisation | None = None,
) -> Key:
    """A client's key, or with no client the server's, which has a challenge of its own."""
    channels, height, width = shape
    challenge = Challenge(
        secret=derive(secret, "challenge"),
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
        federation=public_key(server_secret),
        research=research,
        challenge=challenge,
    )
