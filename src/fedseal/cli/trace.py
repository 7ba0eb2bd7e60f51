from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, err, out, print_json, progress
from fedseal.cli.verify import Base, Model, Reference, SuspectArgument, Timeout

Examples = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Inputs: a few give queries their form, and many find a student."
    ),
]
Queries = Annotated[
    int | None, typer.Option(metavar="N", help="The most inputs or prompts to send.")
]
ServedModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of a language server's models.")
]
NoUploads = Annotated[
    bool, typer.Option("--no-uploads", help="The last copies were never sent back to a server.")
]


def trace(
    suspect: SuspectArgument,
    keys: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of fingerprints, or of clients' keys.")
    ],
    base: Base = None,
    model: Model = None,
    examples: Examples = None,
    queries: Queries = None,
    answers: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Where to save answers, or go on from them.")
    ] = None,
    served_model: ServedModel = None,
    no_uploads: NoUploads = False,
    registry: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The record of committed keys.")
    ] = None,
    reference: Reference = None,
    figure: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw every recipient's score.")
    ] = None,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Name whose copy of a model leaked."""
    from fedseal.errors import FedsealError
    from fedseal.fingerprints import tracing

    if figure and figure.suffix.lower() != ".png":
        raise FedsealError(f"The figure is a PNG image, so end {figure} in .png.")
    with progress() as show:
        found = tracing.trace(
            suspect,
            keys,
            base,
            model,
            examples,
            queries,
            registry=registry,
            reference=reference,
            timeout=timeout,
            answers=answers,
            served_model=served_model,
            no_uploads=no_uploads,
            progress=show,
        )
    for cause in found.unchecked:
        err.print(f"Not checked: {cause}")
    if as_json:
        print_json(found.to_dict())
    else:
        out.print(str(found))
    if figure:
        from fedseal.simulation.report.scores import write_scores

        write_scores({"Scores": found}, figure)
