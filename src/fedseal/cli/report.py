from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import out
from fedseal.errors import FedsealError


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Finished runs.")],
    file: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="By default it goes into the first DIR."),
    ] = None,
) -> None:
    """Write one self-contained HTML report, of a run or of several compared."""
    from fedseal.simulation.experiment.directory import RunDirectory
    from fedseal.simulation.experiment.reporting import write_report

    file = file or folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    if file.suffix.lower() not in (".html", ".htm"):
        raise FedsealError(f"The report is a web page, so name it *.html, not {file.name}.")
    write_report([RunDirectory(folder) for folder in folders], file)
    out.print(f"Report: {file}")
