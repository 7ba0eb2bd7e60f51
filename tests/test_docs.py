"""The manual's commands and code run, and the examples do what they say."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from support import ROOT, cli

from fedseal.simulation.experiment.loading import PRESETS, load_experiment
from fedseal.simulation.experiment.settings import experiment_type

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
DEMO = "demo --out demo"
SMALL = "data.source=sample data.max_per_client=20 data.max_test=50 model.width=16"
SMALL += " federation.clients=3 federation.rounds=1 sanitizer.relearning_steps=1"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def shortened(words):
    """Runs that take minutes are shrunk, and tables are only planned."""
    if words[0] == "run" and "--label" in words:
        return [*words, "--set", "federation.rounds=2"]
    if words[0] == "run":
        return [*words, *(word for setting in SMALL.split() for word in ("--set", setting))]
    return [*words, "--plan"] if words[0] == "reproduce" else words


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def steps(page):
    """What a reader runs, in order: experiment files, programs and single commands."""
    found = []
    for language, block in blocks(page):
        if language == "toml" or (language == "python" and not block.startswith("# examples/")):
            found.append((language, block))
        elif language == "sh":
            lines = re.findall("^(fedseal|cp) (.*)", block.replace("\\\n", ""), re.MULTILINE)
            found += [(program, line) for program, line in lines if line != DEMO]
    return found


def follow(page):
    variables = {}
    for kind, text in steps(page):
        if kind == "toml":
            Path("experiment.toml").write_text(text)
            load_experiment("experiment.toml")
        elif kind == "python":
            exec(text, variables)
        elif kind == "cp":
            shutil.copy(*shlex.split(text, comments=True))
        else:
            result = cli(*shortened(shlex.split(text, comments=True)))
            expected = re.search(r"# exits (\d)$", text)
            assert result.exit_code == (int(expected[1]) if expected else 0), result.output


ON_THE_DEMO = [page for page in PAGES if any("demo/" in text for _, text in steps(page))]
ON_THEIR_OWN = [page for page in PAGES if steps(page) and page not in ON_THE_DEMO]


@pytest.mark.slow
def test_the_demo_and_the_pages_that_work_on_its_files(tmp_path):
    with chdir(tmp_path):
        shown = cli(*DEMO.split()).output
        verdicts = re.findall("(?:NOT )?VERIFIED", shown)
        assert verdicts == ["VERIFIED", "NOT VERIFIED"] * 2 + ["NOT VERIFIED", "VERIFIED"]
        assert "None survives" in shown and "clears it" in shown and "does not rest on" in shown
        assert re.findall(r"  (clinic-\d+): ", shown) == ["clinic-7", "clinic-12", "clinic-3"]
        for page in ON_THE_DEMO:
            follow(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", ON_THEIR_OWN, ids=name_of)
def test_a_page_can_be_followed_in_a_new_folder(tmp_path, page):
    with chdir(tmp_path):
        torch.save(torch.nn.Linear(200, 100).state_dict(), "model.pt")  # the reader's own model
        follow(page)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Those that GitHub gives to the page's headings."""
    headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_excerpts_are_from_the_examples_and_links_lead_somewhere(page):
    for _, block in blocks(page):
        heading, *lines = block.splitlines()
        if heading.startswith("# examples/"):
            assert set(lines) <= set((ROOT / heading[2:]).read_text().splitlines())
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file}#{anchor}"


def test_every_page_is_listed_and_the_source_names_only_pages_that_exist():
    indexes = [ROOT / "README.md", ROOT / "docs/benchmarks/README.md"]
    listed = {file for index in indexes for file, _ in links(index)}
    assert set(ROOT.glob("docs/**/*.md")) <= listed
    for file in ROOT.glob("src/**/*.py"):
        for name in re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8")):
            assert (ROOT / name).exists(), f"{file} names {name}"


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/*.toml")), ids=lambda file: file.name)
def test_the_recorded_runs_are_valid_experiments_that_the_benchmarks_name(file):
    assert load_experiment(file) != load_experiment({})
    pages = [page.read_text(encoding="utf-8") for page in ROOT.glob("docs/benchmarks/*.md")]
    assert any(f"benchmarks/{file.name}" in page for page in pages)


def test_the_generated_reference_is_up_to_date():
    pages = runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]()
    for page, text in pages.items():
        assert page.read_text(encoding="utf-8") == text, "Run `make reference`."


def test_every_setting_and_preset_is_in_the_manual():
    settings = (ROOT / "docs/reference/settings.md").read_text(encoding="utf-8")
    names = [name.rpartition(".")[2] for name in experiment_type().names()]
    assert [n for n in (*names, *PRESETS) if not re.search(rf"[`\[]{n}[`\]]", settings)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "pattern"),
    [
        ("robwe_loop", r"\nVERIFIED.*\nNOT VERIFIED"),
        ("sanitizer_loop", r"before: (9\d|100)%.*clients \[0\].*after: \d%\nVERIFIED"),
    ],
)
def test_examples(tmp_path, example, pattern):
    command = [sys.executable, ROOT / f"examples/{example}.py", tmp_path]
    shown = subprocess.check_output(command, text=True)
    assert re.search(pattern, shown, re.DOTALL), shown
