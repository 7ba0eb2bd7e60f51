from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json, progress
from fedseal.cli.recipient_keys import RecipientKey, keys_in
from fedseal.errors import FedsealError
from fedseal.wording import command_line

ModelArgument = Annotated[
    Path, typer.Argument(help="A weights file, or the folder of a model or a pipeline.")
]
Keys = Annotated[
    Path, typer.Option(metavar="DIR", help="Keeps the secret, the record and the model.")
]
Label = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The release's name in the ledger.")
]
Frozen = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Tensors that are public, and so get no offset."),
]


def issue(
    model: ModelArgument,
    keys: Keys,
    folder: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Gets each NAME/ or NAME.parcel.")
    ],
    to: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A recipient. Repeat for more.")
    ] = None,
    to_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Recipients: one name a line, or a table.")
    ] = None,
    to_last: Annotated[
        bool, typer.Option("--to-last", help="Everybody who was sent the last release.")
    ] = False,
    request: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A signed request, to answer with a parcel. Repeatable."),
    ] = None,
    recipient_key: RecipientKey = None,
    registry: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Each request must have its member's key.")
    ] = None,
    label: Label = None,
    strength: Annotated[
        float | None,
        typer.Option(metavar="X", help="A share of each weight. The default suits the model."),
    ] = None,
    frozen: Frozen = None,
    architecture: Annotated[
        str | None,
        typer.Option("--model", metavar="NAME", help="A classifier's architecture, as for trace."),
    ] = None,
    examples: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Unlabelled inputs, to measure copies and mark students."
        ),
    ] = None,
    loss: Annotated[
        float | None,
        typer.Option(metavar="POINTS", help="The most accuracy that a copy may lose. Default 0.4."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give each recipient a copy of a model with its own fingerprint."""
    from fedseal.fingerprints import releases
    from fedseal.parcels import packing

    if request and (to or to_file or to_last):
        raise FedsealError("A request names its recipient. Issue ordinary copies separately.")
    if not request and (recipient_key or registry):
        raise FedsealError("--recipient-key and --registry go with --request.")
    if request and (architecture or examples or loss is not None):
        raise FedsealError(
            "The keeper never sees a parcel's copy, so it cannot be measured. --model, --examples "
            "and --loss go with --to."
        )
    with progress():
        if request:
            release = packing.issue_parcels(
                model,
                request,
                keys,
                folder,
                label=label,
                recipient_keys=keys_in(recipient_key),
                registry=registry,
                strength=strength,
                frozen=frozen or (),
            )
        else:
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
                architecture=architecture,
                examples=examples,
                loss=loss,
            )
    if as_json:
        return print_json(
            {
                "copies": {name: str(path) for name, path in release.copies.items()},
                "left_out": release.left_out,
                "unmarked": release.unmarked,
                "label": release.label,
                "strengths": release.strengths,
                "public_keys": release.public_keys,
                "costs": {name: asdict(cost) for name, cost in release.costs.items()},
            }
        )
    if release.label:
        out.print(f"Release “{release.label}”")
    for name, path in release.copies.items():
        out.print(f"{name}: {path}")
        if name in release.costs:
            out.print(f"  {release.costs[name]}")
        if name in release.public_keys:
            out.print(f"  requested with the key {release.public_keys[name]}")
    for name, reason in release.left_out.items():
        out.print(f"Left out {name} ({reason.rstrip('.')}).")
    for name in release.unmarked:
        out.print(f"Copied {name} without a fingerprint: it is frozen, constant or too small.")
    for name, used in release.strengths.items():
        out.print(f"Strength of {name}: {used or 'as when it was first issued'}.")
    keeper, sent = ("--keys", release.keys), "parcel" if request else "copy"
    check = "Test a copy on your own data. If it is worse, issue again with a lower --strength."
    if release.costs:
        check = "The losses are estimates from unlabelled examples. Test a copy on labelled ones."
    if request:
        check = "Put each recipient's key in a contract that it signs. Proving a leak needs that."
    return out.print(
        "\nNext:\n"
        f"  1. {check}\n"
        f"  2. Send each recipient its own {sent}, and nobody the original.\n"
        f"  3. Keep the folder {release.keys} secret, and back it up: tracing needs it.\n"
        f"To see who got what: {command_line('copies', *keeper)}\n"
        f"If a copy leaks: {command_line('trace', 'SUSPECT', *keeper)}"
    )
