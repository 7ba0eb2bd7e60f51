from dataclasses import asdict

import typer

from fedseal.cli.console import AsJson, print_json, progress
from fedseal.cli.issue import Frozen, Keys, Label, ModelArgument


def offer(
    model: ModelArgument,
    keys: Keys,
    label: Label = None,
    frozen: Frozen = None,
    as_json: AsJson = False,
) -> None:
    """Print the command with which a recipient requests this very release."""
    from fedseal.parcels import offering

    with progress():
        made = offering.offer(model, keys, label=label, frozen=frozen or ())
    if as_json:
        print_json(asdict(made))
    else:
        typer.echo(str(made))
