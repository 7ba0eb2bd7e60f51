from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, err, out, print_json, progress
from fedseal.cli.trace import NoUploads
from fedseal.cli.verify import Timeout


def scan(
    keys: Annotated[Path, typer.Option(metavar="DIR", help="Your folder of fingerprints.")],
    suspects: Annotated[
        list[str] | None,
        typer.Argument(metavar="SUSPECT...", help="Files, folders and hf://ORG/NAME addresses."),
    ] = None,
    derived_from: Annotated[
        str | None,
        typer.Option(
            metavar="ORG/NAME", help="Add every model on the Hub that declares this base."
        ),
    ] = None,
    file: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The table. A stopped scan goes on.")
    ] = Path("scan.csv"),
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that adapters were trained on.")
    ] = None,
    download: Annotated[
        float, typer.Option(metavar="GB", help="The most to fetch where screening is not enough.")
    ] = 1.0,
    no_uploads: NoUploads = False,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Trace many suspects, and write one table. Exits 2 if none of them could be checked."""
    from fedseal.fingerprints.scanning import rows
    from fedseal.fingerprints.scanning import scan as scanning

    try:
        with progress() as show:
            found = scanning.scan(
                suspects or (),
                keys,
                derived_from=derived_from,
                out=file,
                base=base,
                download=download,
                no_uploads=no_uploads,
                timeout=timeout,
                progress=show,
            )
    except KeyboardInterrupt:
        err.print("Interrupted. Run the same command to go on.")
        raise typer.Exit(130) from None
    if as_json:
        print_json(found.to_dict() | {"table": str(file)})
    else:
        out.print(f"{found}\nTable: {file}")
    if all(row.result == rows.NOT_CHECKED for row in found.rows):
        raise typer.Exit(2)
