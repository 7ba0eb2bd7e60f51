from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json


def issue(
    model: Annotated[
        Path, typer.Argument(help="A weights file, or the folder of a model or a pipeline.")
    ],
    to: Annotated[list[str], typer.Option(metavar="NAME", help="A recipient. Repeat for more.")],
    keys: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps the secret, the record and the model.")
    ],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="Copies go to DIR/NAME/.")],
    strength: Annotated[
        float | None,
        typer.Option(metavar="X", help="A share of each weight. The default suits the model."),
    ] = None,
    frozen: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Tensors that are public, and so get no offset."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give each recipient a copy of a model with its own fingerprint."""
    from fedseal.fingerprints import releases

    release = releases.issue(model, to, keys, folder, strength=strength, frozen=frozen or ())
    if as_json:
        copies = {name: str(path) for name, path in release.copies.items()}
        return print_json(
            {"copies": copies, "left_out": release.left_out, "unmarked": release.unmarked}
        )
    for name, path in release.copies.items():
        out.print(f"{name}: {path}")
    for name, reason in release.left_out.items():
        out.print(f"Left out {name} ({reason.rstrip('.')}).")
    for name in release.unmarked:
        out.print(f"Copied {name} without a fingerprint: it is frozen, constant or too small.")
    return out.print(f"Keep {release.keys} secret, and back it up: tracing needs it.")
