from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json, progress
from fedseal.cli.particulars import AccusedNames, CaseReference, ClaimantName, FoundAt, accused_in
from fedseal.cli.recipient_keys import RecipientKey, keys_in
from fedseal.cli.stamp import Certificates
from fedseal.cli.trace import Examples, Queries, ServedModel
from fedseal.cli.verify import Base, Model, Timeout


def judge(
    claims: Annotated[list[Path], typer.Argument(metavar="CLAIM...", help="One claim, or rivals.")],
    suspect: Annotated[
        str, typer.Option("--suspect", metavar="SUSPECT", help="Your own copy, or its URL.")
    ],
    base: Base = None,
    model: Model = None,
    certificates: Certificates = None,
    digest: Annotated[
        list[str] | None, typer.Option(metavar="HEX", help="A registry's digest, as published.")
    ] = None,
    recipient_key: RecipientKey = None,
    disclosure: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An accused's answer, from disclose.")
    ] = None,
    refused: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An accused who refused to disclose.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="The finding; by default beside the claim."),
    ] = None,
    examples: Examples = None,
    queries: Queries = None,
    served_model: ServedModel = None,
    timeout: Timeout = 30,
    case_reference: CaseReference = None,
    claimant_name: ClaimantName = None,
    accused: AccusedNames = None,
    found_at: FoundAt = None,
    arbiter: Annotated[
        str | None, typer.Option(metavar="NAME", help="Your name, for the place to sign.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Repeat the check of each claim, and write a finding in HTML. Exits like verify."""
    from fedseal.disputes import judging

    file = file or claims[0].parent / f"{claims[0].stem}.finding.html"
    with progress():
        finding = judging.judge(
            claims,
            suspect,
            out=file,
            base=base,
            model=model,
            certificates=certificates or (),
            digests=digest or (),
            recipient_keys=keys_in(recipient_key),
            disclosures=disclosure or (),
            refused=refused or (),
            examples=examples,
            queries=queries,
            served_model=served_model,
            timeout=timeout,
            case_reference=case_reference,
            claimant_name=claimant_name,
            accused=accused_in(accused),
            found_at=found_at,
            arbiter=arbiter,
        )
    if as_json:
        print_json(finding.to_dict() | {"finding": str(file)})
    else:
        out.print(f"{finding}\n\nFinding: {file}")
    raise typer.Exit(0 if finding.verified else 1)
