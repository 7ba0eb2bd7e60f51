from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json
from fedseal.errors import as_cannot_check
from fedseal.wording import command_line

SuspectArgument = Annotated[
    str,
    typer.Argument(help="A file or folder, hf://ORG/NAME, an inference URL, or file.py:function."),
]
Reference = Annotated[
    str | None, typer.Option(metavar="FILE", help="Your own copy, to undo permuted units.")
]
Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="The architecture, to query a weights file.")
]
Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="The public model that training began from.")
]
RegistryFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The record of committed keys.")
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", min=0.01, help="For each request.")]


def verify(
    suspect: SuspectArgument,
    key: Annotated[Path, typer.Option(metavar="FILE", help="The claimant's key.")],
    registry: RegistryFile = None,
    digest: Annotated[
        str | None, typer.Option(metavar="HEX", help="The registry's digest, as published.")
    ] = None,
    reference: Reference = None,
    model: Model = None,
    base: Base = None,
    trigger: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A Sanitizer client's own trigger, to print its WDR."),
    ] = None,
    target: Annotated[
        int | None, typer.Option(metavar="CLASS", help="That trigger's class, if not the key's.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report for an arbiter.")
    ] = None,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Check a suspect against a key. Exits 0 if verified, 1 if not, 2 if it could not check."""
    from fedseal.disputes.reports import require_free_for_report, write_report
    from fedseal.registry.keys import load_key
    from fedseal.verification import verifying as verification

    if report:
        require_free_for_report(report)
    with as_cannot_check():
        own = load_key(key)  # once, since it may come through a pipe
    verdict = verification.verify(
        suspect,
        own,
        registry=registry,
        digest=digest,
        reference=reference,
        model=model,
        base=base,
        trigger=trigger,
        target=target,
        timeout=timeout,
    )
    if report:
        options: dict[str, object] = {"key": key.name, "registry": registry, "digest": digest}
        options |= {"reference": reference, "model": model, "base": verdict.base}
        options |= {"trigger": trigger and trigger.name, "target": target}
        given = {name: value for name, value in options.items() if value is not None}
        words = [word for name, value in given.items() for word in (f"--{name}", str(value))]
        command = command_line("verify", verdict.suspect, *words)
        write_report(verdict, own, report, command, is_published=bool(digest))
    if as_json:
        print_json(verdict.to_dict())
    else:
        out.print(str(verdict))
    raise typer.Exit(0 if verdict.verified else 1)
