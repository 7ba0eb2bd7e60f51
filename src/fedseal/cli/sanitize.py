from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json, progress


def sanitize(
    file: Annotated[Path, typer.Argument(metavar="MODEL", help="An image classifier's weights.")],
    data: Annotated[
        str, typer.Option(metavar="SOURCE", help="Clean images: a folder, a file or a name.")
    ],
    result: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The safetensors file to write.")
    ],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The architecture, such as file.py:build.")
    ] = None,
    setting: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="data.NAME=VALUE", help="How to read the images, as for `run`."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            "--relearning-steps",
            metavar="N",
            min=1,
            help="By default 400, and up to 1,000 more if a backdoor is left.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the searches.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Remove the backdoors of a finished model, with a few clean images."""
    from fedseal.simulation.model_files import sanitize_file

    with progress() as show:
        sanitized = sanitize_file(file, model, data, setting or [], result, steps, seed, show)
    if as_json:
        return print_json(sanitized.to_dict())
    return out.print(f"{sanitized}\nWrote {result}")
