"""The options with which `claim` and `judge` state the particulars of a case."""

from typing import Annotated

import typer

from fedseal.errors import FedsealError

CaseReference = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The case's reference, for the finding.")
]
ClaimantName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The claimant's legal name.")
]
AccusedNames = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The accused's legal name. For a leak, RECIPIENT=NAME."),
]
FoundAt = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Where and when the suspect was found.")
]


def accused_in(given: list[str] | None) -> str | dict[str, str] | None:
    if not given:
        return None
    if not any("=" in text for text in given):
        return "; ".join(given)
    names = dict(text.rpartition("=")[::2] for text in given)
    if "" in names or len(names) < len(given):
        raise FedsealError("Write each --accused as RECIPIENT=NAME, and each recipient once.")
    return names
