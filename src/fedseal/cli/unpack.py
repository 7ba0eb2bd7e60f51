from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json, progress


def unpack(
    parcel: Annotated[Path, typer.Argument(help="The keeper's answer to your request.")],
    secret: Annotated[Path, typer.Option(metavar="FILE", help="That request's secret.")],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="Gets the copy's files.")],
    as_json: AsJson = False,
) -> None:
    """Write your copy of a model from a parcel."""
    from fedseal.parcels import unpacking

    with progress():
        found = unpacking.unpack(parcel, secret, folder)
    if as_json:
        return print_json(
            {"copy": str(found.copy), "keeper": found.keeper, "release": found.release}
        )
    what = f"The release “{found.release}”" if found.release else "Sent"
    return out.print(
        f"Your copy: {found.copy}\n"
        f"{what} by the keeper {found.keeper}\n"
        "Keep the copy from the keeper too, with any model or API that you make from it.\n"
        f"Back up {secret} again. It now holds the keeper's signed note of what it sent."
    )
