from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json, progress
from fedseal.wording import command_line


def issue(
    model: Annotated[
        Path, typer.Argument(help="A weights file, or the folder of a model or a pipeline.")
    ],
    keys: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps the secret, the record and the model.")
    ],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="Copies go to DIR/NAME/.")],
    to: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A recipient. Repeat for more.")
    ] = None,
    to_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Recipients: one name a line, or a table.")
    ] = None,
    to_last: Annotated[
        bool, typer.Option("--to-last", help="Everybody who was sent the last release.")
    ] = False,
    label: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The release's name in the ledger.")
    ] = None,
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

    with progress():
        release = releases.issue(
            model,
            to or (),
            keys,
            folder,
            label=label,
            to_file=to_file,
            to_last=to_last,
            strength=strength,
            frozen=frozen or (),
        )
    if as_json:
        return print_json(
            {
                "copies": {name: str(path) for name, path in release.copies.items()},
                "left_out": release.left_out,
                "unmarked": release.unmarked,
                "label": release.label,
                "strengths": release.strengths,
            }
        )
    if release.label:
        out.print(f"Release “{release.label}”")
    for name, path in release.copies.items():
        out.print(f"{name}: {path}")
    for name, reason in release.left_out.items():
        out.print(f"Left out {name} ({reason.rstrip('.')}).")
    for name in release.unmarked:
        out.print(f"Copied {name} without a fingerprint: it is frozen, constant or too small.")
    for name, used in release.strengths.items():
        out.print(f"Strength of {name}: {used or 'as when it was first issued'}.")
    keeper = "--keys", release.keys
    return out.print(
        "\nNext:\n"
        "  1. Test a copy on your own data. If it is worse, issue again with a lower --strength.\n"
        "  2. Send each recipient its own copy, and nobody the original.\n"
        f"  3. Keep the folder {release.keys} secret, and back it up: tracing needs it.\n"
        f"To see who got what: {command_line('copies', *keeper)}\n"
        f"If a copy leaks: {command_line('trace', 'SUSPECT', *keeper)}"
    )
