from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, err, out, print_json
from fedseal.cli.verify import Model, Reference, SuspectArgument, Timeout


def trace(
    suspect: SuspectArgument,
    keys: Annotated[Path, typer.Option(metavar="DIR", help="A folder of clients' keys.")],
    reference: Reference = None,
    model: Model = None,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Name whose model leaked, among many keys."""
    from fedseal.fingerprints import tracing

    found = tracing.trace(suspect, keys, reference=reference, model=model, timeout=timeout)
    for cause in found.unchecked:
        err.print(f"Not checked: {cause}")
    if as_json:
        return print_json(found.to_dict())
    out.print(f"The suspect carries {len(found.clients) or 'none'} of {found.keys_tried} keys.")
    for client, p_value in zip(found.clients, found.p_values):
        out.print(f"  client {client}: p = {p_value:.2g}, corrected for the number of keys")
    return None
