"""Writes the pages on the commands and the Python API from the code: `make reference`."""

import ast
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import typer

import fedseal
import fedseal.flare
import fedseal.flower
from fedseal.cli import app

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- `make reference` writes this page from the code. Do not edit it. -->"
API_INTRODUCTION = """\
These names are the public API, and later releases keep them working. Every other module is
internal. Messages go to the `fedseal` logger. `fedseal.flare` and `fedseal.flower` need the extras
of those names."""
COMMANDS_INTRODUCTION = """\
`fedseal COMMAND --help` prints the same. An option with `...` may be given more than once. Every
command exits with 2 if it fails, because 1 means "not verified"."""
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
HEADERS = {"Args": ["Argument", "Meaning"], "Raises": ["Raises", "When"]}
LINE_LENGTH = 100
# Flower's strategies use these among themselves.
INTERNAL_MEMBERS = {"count_name", "name_nodes", "use_fingerprints"}


def one_line(text):
    return " ".join(text.split())


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = [[one_line(cell).replace("|", "\\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def entries(section):
    """Pairs of a name and its text. An entry begins at the margin, and goes on indented."""
    found = re.split(r"\n(?=\S)", textwrap.dedent(section).strip())
    return [entry.partition(":")[::2] for entry in found]


def section_as_markdown(match):
    title, section = match.groups()
    if title == "Attributes":  # `attributes` lists these with the fields and properties
        return ""
    if title not in HEADERS:
        return f"**{title}:** {one_line(section)}\n"
    return table(HEADERS[title], [[f"`{name}`", text] for name, text in entries(section)]) + "\n"


def description(thing):
    text = SECTION.sub(section_as_markdown, inspect.getdoc(thing) or "")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def signature(name, function):
    """The call without its types, which the docstring gives in words."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    # A function as a default prints with its address, which differs from run to run.
    call = re.sub(r"<function .*? at 0x\w+>", "...", f"{name}{inspect.Signature(parameters)}")
    lines = textwrap.wrap(call, LINE_LENGTH, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(["```text", *lines, "```"])


def is_public(name):
    return not name.startswith("_") and name not in INTERNAL_MEMBERS


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("fedseal.")]


def attributes(cls):
    """Rows for the fields, the properties, and whatever the docstring gives as attributes."""
    texts = {}
    for base in reversed(own_classes(cls)):
        # The docstring of a field exists only in the source.
        body = ast.parse(inspect.getsource(base)).body[0].body
        for statement, following in zip(body, [*body[1:], None]):
            if isinstance(statement, ast.AnnAssign):
                has_docstring = isinstance(following, ast.Expr)
                texts[statement.target.id] = following.value.value if has_docstring else ""
        for name, member in vars(base).items():
            if isinstance(member, property | cached_property):
                texts[name] = inspect.getdoc(member) or ""
    for title, section in SECTION.findall(inspect.getdoc(cls) or ""):
        if title == "Attributes":
            texts.update(entries(section))
        elif title == "Args":  # a dataclass may describe its fields there
            for name, _ in entries(section):
                if texts.get(name) == "":
                    del texts[name]
    return [[f"`{name}`", text] for name, text in texts.items() if is_public(name)]


def methods(cls):
    """The public methods that fedseal defines and describes."""
    found = {}
    for base in own_classes(cls):
        for name, member in vars(base).items():
            if inspect.isfunction(member) and is_public(name) and member.__doc__:
                found.setdefault(name, member)
    return found


def entry(name, thing):
    if not inspect.isclass(thing):
        return [f"## {name}", signature(name, thing), description(thing)]
    parts = [f"## {name}"]
    constructor = thing.__init__
    # A dataclass's constructor is generated, so it has no source. Its fields are listed below.
    if inspect.isfunction(constructor) and constructor.__code__.co_filename.endswith(".py"):
        parts += [signature(name, constructor), description(thing)]
        if constructor.__doc__:
            parts.append(description(constructor))
    else:
        parts.append(description(thing))
    if rows := attributes(thing):
        parts.append(table(["Attribute", "Meaning"], rows))
    for method, function in methods(thing).items():
        heading = f"### {thing.__name__}.{method}"
        parts += [heading, signature(method, function), description(function)]
    return parts


def summary(text):
    return (text or "").split("\n\n")[0]


def api_page():
    things = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (fedseal, fedseal.flare, fedseal.flower)
        for name in sorted(package.__all__, key=lambda name: (name[0].isupper(), name))
    }
    contents = [
        [f"[`{name}`](#{name.replace('.', '').lower()})", summary(inspect.getdoc(thing))]
        for name, thing in things.items()
    ]
    parts = ["# Python API", NOTICE, API_INTRODUCTION, table(["Name", "Summary"], contents)]
    for name, thing in things.items():
        parts += entry(name, thing)
    return parts


def parameter_row(parameter):
    value = parameter.metavar or parameter.type.name.upper()
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
    elif parameter.is_flag:
        name = parameter.opts[0]
    else:
        name = f"{parameter.opts[0]} {value}"
    if parameter.multiple:
        name += " ..."
    meaning = parameter.help or ""
    if parameter.required:
        default = "Required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    return [f"`{name}`", default, meaning]


def commands_page():
    commands = typer.main.get_command(app).commands
    contents = [
        [f"[`{name}`](#fedseal-{name})", summary(command.help)]
        for name, command in commands.items()
    ]
    parts = ["# Commands", NOTICE, COMMANDS_INTRODUCTION, table(["Command", "Summary"], contents)]
    for name, command in commands.items():
        rows = [parameter_row(parameter) for parameter in command.params]
        parts += [f"## fedseal {name}", command.help]
        parts.append(table(["Argument", "Default", "Meaning"], rows))
    return parts


def pages():
    """The text of each page, by its path."""
    parts = {FOLDER / "api.md": api_page(), FOLDER / "commands.md": commands_page()}
    return {path: "\n\n".join(filter(None, own)) + "\n" for path, own in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
