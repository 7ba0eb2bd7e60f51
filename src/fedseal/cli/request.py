from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json


def request(
    name: Annotated[str, typer.Option("--as", metavar="NAME", help="Your name as a recipient.")],
    folder: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Gets NAME.request and NAME.secret.")
    ],
    keeper: Annotated[
        str | None, typer.Option(metavar="HEX", help="The keeper's public key, from its offer.")
    ] = None,
    release: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The release's label, from the offer.")
    ] = None,
    model_tag: Annotated[
        list[str] | None, typer.Option(metavar="HEX", help="Each model's tag, from the offer.")
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Sign with your federation's key, or an earlier secret's."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Ask for a copy that the keeper never sees, and so cannot leak in your name."""
    from fedseal.parcels import requesting

    made = requesting.request(
        name, folder, keeper=keeper, release=release, model_tags=model_tag or (), key=key
    )
    if as_json:
        files = {"request": str(made.file), "secret": str(made.secret)}
        return print_json(files | {"public_key": made.public_key, "sha256": made.sha256})
    out.print(
        f"Send {made.file} to the keeper.\n"
        f"Keep {made.secret} to yourself, and back it up. It opens the parcel, and can clear you "
        "of a false claim.\n"
        f"Your public key, for the contract: {made.public_key}"
    )
    if not model_tag:
        out.print(
            "The request is open to any model. The keeper's `fedseal offer` can tie it to one."
        )
    return None
