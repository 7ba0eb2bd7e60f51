from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, print_json


def copies(
    keys: Annotated[Path, typer.Option(metavar="DIR", help="The folder of fingerprints.")],
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="List only this recipient's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List who was sent which release, when, and each file's SHA-256."""
    from fedseal.fingerprints import ledger

    found = ledger.copies(keys, to)
    if as_json:
        print_json(found.to_dict())
    else:
        typer.echo(str(found))
