"""The manual's commands and code run, and the examples do what they say."""

import re
import shlex
import subprocess
import sys
from contextlib import chdir

import pytest
from support import ROOT, cli

import fedseal
from fedseal.simulation.experiment.loading import PRESETS, load_experiment
from fedseal.simulation.experiment.settings import experiment_type

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALL = "data.source=sample data.max_per_client=20 data.max_test=50 model.width=16"
SMALL += " federation.clients=3 federation.rounds=1 sanitizer.relearning_steps=1"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def shortened(words):
    """Runs that take minutes are shrunk, and tables are only planned."""
    if words[0] == "run":
        return [*words, *(word for setting in SMALL.split() for word in ("--set", setting))]
    return [*words, "--plan"] if words[0] == "reproduce" else words


@pytest.mark.slow
def test_the_demo_and_then_every_command_and_program_in_the_manual(tmp_path):
    with chdir(tmp_path):
        shown = cli("demo", "--out", "demo").output
        verdicts = re.findall("(?:NOT )?VERIFIED", shown)
        assert verdicts == ["VERIFIED", "NOT VERIFIED"] * 2 and "None survives" in shown
        assert re.findall(r"  (clinic-\d+): ", shown) == ["clinic-7", "clinic-12", "clinic-3"]
        for language, block in (found for page in PAGES for found in blocks(page)):
            if language == "toml":
                (tmp_path / "experiment.toml").write_text(block)
                load_experiment("experiment.toml")
            elif language == "python" and not block.startswith("# examples/"):
                exec(block, {})
            for line in re.findall("^fedseal (.*)", block.replace("\\\n", ""), re.MULTILINE):
                result = cli(*shortened(shlex.split(line, comments=True)))
                assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_excerpts_are_from_the_examples_and_links_lead_somewhere(page):
    for _, block in blocks(page):
        heading, *lines = block.splitlines()
        if heading.startswith("# examples/"):
            assert set(lines) <= set((ROOT / heading[2:]).read_text().splitlines())
    for link in re.findall(r"\]\((?!http)([^)#]*)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/*.toml")), ids=lambda file: file.name)
def test_the_recorded_runs_are_valid_experiments_that_the_results_name(file):
    assert load_experiment(file) != load_experiment({})
    assert f"benchmarks/{file.name}" in (ROOT / "docs/results.md").read_text(encoding="utf-8")


def test_every_setting_preset_and_public_name_is_in_the_manual():
    settings = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    names = [name.rpartition(".")[2] for name in experiment_type().names()]
    assert [n for n in (*names, *PRESETS) if not re.search(rf"[`\[]{n}[`\]]", settings)] == []
    guide = (ROOT / "docs/loops.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in guide and getattr(fedseal, name) for name in fedseal.__all__)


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
