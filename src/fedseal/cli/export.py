from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import out


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")],
    client: Annotated[int, typer.Option(metavar="ID", help="Counted from 0.")],
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The file to write.")],
) -> None:
    """Write one client's whole personalised model as safetensors."""
    from fedseal.simulation.experiment import directory

    out.print(f"Wrote client {client}'s model to {directory.export(folder, client, file)}")
