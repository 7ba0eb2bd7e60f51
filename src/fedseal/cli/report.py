from pathlib import Path
from typing import Annotated

import typer

import fedseal
from fedseal.cli.console import out


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Finished runs.")],
    file: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="By default it goes into the first DIR."),
    ] = None,
) -> None:
    """Write one self-contained HTML report, of a run or of several compared."""
    out.print(f"Report: {fedseal.report(folders, file)}")
