"""Sanitizer's keys. The server makes them all before training, and adds the triggers after it."""

from fedseal.expansion import derive_secret
from fedseal.federation.scheme import ServerInputs
from fedseal.registry.keys import Key, public_key
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.watermarks.challenge import Challenge

CELLS = 8


def challenge_key(
    inputs: ServerInputs[SanitizerSettings], server: Key | None, client: int | None
) -> Key:
    """A client's key or, given no `server`, the server's, which has a challenge of its own."""
    assert inputs.defence
    channels, height, width = inputs.defence.probe().shape[1:]
    secret, research = inputs.secrets.recall(client)
    challenge = Challenge(
        secret=derive_secret(secret, "challenge"),
        shape=(channels, height, width),
        classes=inputs.layout.classes,
        count=inputs.settings.challenge,
        cells=min(CELLS, height, width),
        solid_environment=inputs.settings.relearning == "paper",
        normalisation=inputs.normalisation,
    )
    return Key(
        scheme="sanitizer",
        client=client,
        secret=secret,
        federation=server.federation if server else public_key(secret),
        research=server.research if server else research,
        challenge=challenge,
    )
