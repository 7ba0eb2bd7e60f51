from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import err, out, progress
from fedseal.cli.particulars import AccusedNames, CaseReference, ClaimantName, FoundAt, accused_in
from fedseal.cli.trace import Examples, NoUploads, Queries, ServedModel
from fedseal.cli.verify import Base, Model, Reference, RegistryFile, SuspectArgument, Timeout


def claim(
    suspect: SuspectArgument,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="Where the claim goes.")],
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Your key.")] = None,
    keys: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your folder of fingerprints.")
    ] = None,
    registry: RegistryFile = None,
    recipient: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accuse only this recipient.")
    ] = None,
    reference: Reference = None,
    model: Model = None,
    base: Base = None,
    examples: Examples = None,
    queries: Queries = None,
    served_model: ServedModel = None,
    no_uploads: NoUploads = False,
    timeout: Timeout = 30,
    reveal_secret: Annotated[
        bool,
        typer.Option(
            "--reveal-secret", help="Include the signing secret if a version 1 registry needs it."
        ),
    ] = False,
    case_reference: CaseReference = None,
    claimant_name: ClaimantName = None,
    accused: AccusedNames = None,
    found_at: FoundAt = None,
) -> None:
    """Write a claim that an arbiter can check. Exits like verify, and writes only if verified."""
    from fedseal.disputes import filing

    with progress():
        filed = filing.claim(
            suspect,
            file,
            key=key,
            keys=keys,
            registry=registry,
            recipients=recipient or (),
            reference=reference,
            model=model,
            base=base,
            examples=examples,
            queries=queries,
            served_model=served_model,
            no_uploads=no_uploads,
            timeout=timeout,
            reveal_secret=reveal_secret,
            case_reference=case_reference,
            claimant_name=claimant_name,
            accused=accused_in(accused),
            found_at=found_at,
        )
    out.print(str(filed))
    if not filed:
        err.print("No claim was written.")
        raise typer.Exit(1)
