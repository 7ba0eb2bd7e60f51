"""Each command's help has every argument's text, and no stray escapes."""

import pytest
import typer
from support import cli

from fedseal.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_a_help_page_has_no_escapes_and_describes_its_arguments(name):
    page = "".join(cli(name, "--help").output.split())
    assert "\\" not in page
    for parameter in COMMANDS[name].params:
        if parameter.param_type_name == "argument":
            assert page.count("".join(parameter.help.split())) == 1
        assert "required]" in page or not parameter.required
