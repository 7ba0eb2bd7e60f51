import json
import os
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import cli, key

from fedseal.cli import console


def test_verify_has_three_exit_codes(robwe, tmp_path):
    model = robwe / "client-0.safetensors"
    for suspect, client, code in ((model, 0, 0), (model, 1, 1), (tmp_path / "absent.pt", 0, 2)):
        result = cli("verify", suspect, "--key", key(robwe, client), "--json")
        answer = json.loads(result.stdout)
        assert (result.exit_code, answer["verified"]) == (code, [True, False, None][code])
        assert "p_value" in answer


def test_trace(robwe):
    result = cli("trace", robwe / "client-0.safetensors", "--keys", robwe / "keys", "--json")
    assert (result.exit_code, json.loads(result.stdout)["recipients"]) == (0, ["client-0"])


@pytest.mark.slow
def test_a_run_ends_with_its_answer_and_commands_that_work(tmp_path):
    small = ["model.width=8", "data.max_per_client=20", "federation.rounds=4"]
    words = [word for setting in small for word in ("--set", setting)]
    result = cli("run", "demo-robwe", "--out", tmp_path / "my [run]", *words)
    assert all(topic in result.output for topic in ("Accuracy", "10 of 10 clients", "Flagged"))
    suggested = result.output.partition("Next:\n")[2].splitlines()
    assert [cli(*shlex.split(line)[1:]).exit_code for line in suggested] == [0, 0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run robwee --out {new}", "Did you mean 'robwe'"),
        ("run {run}/registry.json --out {new}", "not valid TOML"),
        ("run {run} --out {new}", "Cannot read"),
        ("run demo-robwe --out {run}", "already holds a run"),
        ("run demo-robwe --out {run}/models", "not an empty folder"),
        ("run demo-robwe --out {new} --set rounds", "NAME=VALUE"),
        ("run demo-robwe --out {new} --set federation=3", "federation"),
        ("export {run} --client 10 --out {new}", "clients 0 to 9"),
        ("export {run} --client 0 --out {run}/keys/client-0.key", "would replace"),
        ("export {run} --client 0 --out {run}/models/global.safetensors", "would replace"),
        ("export {new} --client 0 --out {new}", "not a run directory"),
        ("verify {run}/summary.json --key {run}/keys/client-0.key", "not a weights file"),
        ("verify {model} --key {model}", "not a key"),
        ("verify {model} --key {run}/registry.json", "not a fedseal key"),
        ("verify {model} --key {key} --registry {key}", "not a registry"),
        ("verify {model} --key {key} --report {key}", "not a report"),
        ("trace {model} --keys {new}", "no folder"),
        ("attack {run} --only prune", "Did you mean 'pruning'"),
        ("attack {new}", "not a run directory"),
        ("report {new}", "not a run directory"),
        ("report {run} --out {key}", "web page"),
        ("reproduce robwe-9", "no table"),
        ("reproduce robwe-1 --scale huge", "smoke, cpu, paper"),
        ("reproduce robwe-1 --only mnsit", "no label"),
    ],
)
def test_bad_input_exits_2_with_its_cause(robwe, tmp_path, command, message):
    run = shutil.copytree(robwe, tmp_path / "run")
    places = {"run": run, "new": tmp_path / "new", "key": key(run)}
    result = cli(*command.format(model=run / "client-0.safetensors", **places).split())
    assert result.exit_code == 2 and message in result.output
    assert "raceback" not in result.output and not (tmp_path / "new").exists()
    assert key(run).read_bytes() == key(robwe).read_bytes()


@pytest.mark.slow
def test_output_survives_a_terminal_that_has_only_ascii(tmp_path):
    words = ["reproduce", "robwe-fig1", "--scale", "smoke", "--plan", "--out", tmp_path]
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.check_output([sys.executable, "-m", "fedseal", *words], env=narrow)
    assert b"\\u2013" in shown


def test_time_left_starts_afresh_when_a_further_run_repeats_a_stage(monkeypatch, capsys):
    clock = iter([0, 5, 1000, 1020])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with console.progress() as show:
        for done in (1, 3, 1, 2):
            show("Relearning", done, 3)
    assert capsys.readouterr().err == "Relearning 2/3, 0:00:20 left\n"
