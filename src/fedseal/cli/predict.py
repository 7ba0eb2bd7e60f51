from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import out
from fedseal.wording import counted


def predict(
    file: Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `export` wrote.")],
    table: Annotated[Path, typer.Argument(help="A CSV file with the columns of training.")],
    result: Annotated[Path, typer.Option("--out", metavar="FILE", help="A new CSV file.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Your own model, as in net.py:build.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The decimal mark, if the table is unclear.")
    ] = None,
) -> None:
    """Add a model's predictions to a table, after a run on CSV files."""
    from fedseal.simulation.experiment import predicting

    rows = predicting.predict(file, table, out=result, model=model, decimal=decimal)
    out.print(f"Wrote {counted(len(rows), 'row')} with predictions to {result}")
