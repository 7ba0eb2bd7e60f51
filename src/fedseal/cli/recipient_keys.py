"""The option with which `issue` and `judge` are told recipients' public keys."""

from typing import Annotated

import typer

from fedseal.errors import FedsealError

RecipientKey = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=HEX", help="A recipient's public key, from it or from a contract."),
]


def keys_in(given: list[str] | None) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for text in given or ():
        name, _, key = text.rpartition("=")
        if not name:
            raise FedsealError("Write each --recipient-key as NAME=HEX.")
        keys.setdefault(name, []).append(key)
    return keys
