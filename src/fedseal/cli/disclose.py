from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json


def disclose(
    secret: Annotated[Path, typer.Argument(help="The secret of the request that a claim names.")],
    readings: Annotated[str, typer.Option(metavar="HEX", help="As the finding prints them.")],
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="Where the disclosure goes.")],
    as_json: AsJson = False,
) -> None:
    """Answer a claim of a leak, which convicts or clears you. Your number stays secret."""
    from fedseal.parcels import disclosing

    made = disclosing.disclose(secret, readings, file)
    if as_json:
        counts = {"matches": made.matches, "readings": made.readings}
        return print_json({"disclosure": str(made.file), **counts})
    return out.print(
        f"Of the {made.readings} bits that the claim read, {made.matches} are yours. Guessing gets "
        f"about half.\nGive {made.file} to the arbiter. It proves that count, and reveals no bit."
    )
