"""Mends the help of Typer 0.20, which is the last that Flower allows and predates Click 8.5."""

from typing import Any, get_type_hints

from typer.core import TyperArgument, TyperCommand


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Typer sets an argument's help before it calls Click 8.5, which resets it.
        declared = get_type_hints(self.callback, include_extras=True)
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                parameter.help = declared[str(parameter.name)].__metadata__[0].help

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Click would list the arguments a second time, above Typer's list."""

    def get_help(self, ctx: Any) -> str:
        # Typer escapes "[required]" for Rich, even in a page that Rich does not print.
        return super().get_help(ctx).replace("\\[", "[")
