"""The command line. Commands import their work late, so that help appears at once."""

import sys
from importlib import import_module

import typer

from fedseal.cli.console import Commands, guarded
from fedseal.cli.help_pages import Command

app = typer.Typer(
    cls=Commands,
    help="Prove who owns, who helped train and who leaked a model made by federated learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they print local variables, among them secrets
)
# Each is the function of that name, in the module of that name.
COMMANDS = (
    "demo run export predict sanitize issue offer request unpack copies verify trace scan claim "
    "judge disclose stamp attack report reproduce"
)
for name in COMMANDS.split():
    app.command(cls=Command)(guarded(getattr(import_module(f"fedseal.cli.{name}"), name)))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="fedseal")
