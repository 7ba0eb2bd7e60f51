"""A run directory shows its weights to nobody else, and chooses no code to run."""

import os
import shutil

import pytest
from support import TINY, TINY_SANITIZER, cli, run

import fedseal
from fedseal import FedsealError
from fedseal.simulation.experiment.directory import RunDirectory

NET = """
from pathlib import Path
from torch import nn

Path(__file__).with_suffix(".imported").touch()

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
"""


def test_every_file_of_weights_is_for_its_owner_alone(tmp_path):
    before = os.umask(0o022)
    try:
        run(tmp_path / "run", TINY_SANITIZER, {"federation.rounds": 1})
        fedseal.export(tmp_path / "run", 0, tmp_path / "exported.safetensors")
    finally:
        os.umask(before)
    modes = {file.stem: file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.safetensors")}
    assert {"global", "undefended", "exported"} <= modes.keys() and set(modes.values()) == {0o600}
    assert (tmp_path / "run/registry.json").stat().st_mode & 0o777 == 0o644


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("code")
    (home / "net.py").write_text(NET)
    run(home / "run", {"model.name": f"{home / 'net.py'}:build", "federation.rounds": 1})
    return home


@pytest.fixture
def received(trained, tmp_path):
    """A run that names code, the name of that, and the file that importing it leaves."""
    imported = trained / "net.imported"
    imported.unlink(missing_ok=True)
    folder = shutil.copytree(trained / "run", tmp_path / "run")
    return folder, f"{trained / 'net.py'}:build", imported


def test_attack_imports_only_the_model_that_the_user_names(received, tmp_path):
    folder, name, imported = received
    (tmp_path / "other.py").write_text(NET.replace("32", "48"))
    refused = cli("attack", folder, "--only", "forged key")
    assert refused.exit_code == 2 and "--model" in refused.output
    with pytest.raises(FedsealError, match="runs no code that a stored file names"):
        fedseal.attack(folder)
    with pytest.raises(FedsealError, match="do not fit this model"):
        fedseal.attack(folder, model=f"{tmp_path / 'other.py'}:build")
    assert not imported.exists()
    assert fedseal.attack(folder, model=name, only=["forged key"])["untouched"]["verified"]
    assert imported.exists()


def test_a_stored_experiment_runs_only_the_model_that_the_user_names(received, tmp_path):
    folder, name, imported = received
    stored = folder / "experiment.toml"
    assert cli("run", stored, "--out", folder, "--resume").exit_code == 2
    with pytest.raises(FedsealError, match=r"--set model\.name"):
        fedseal.run(stored, tmp_path / "again")
    with pytest.raises(FedsealError, match="other settings"):
        fedseal.run(TINY, folder, resume=True)
    assert not imported.exists()
    resumed = cli("run", stored, "--out", folder, "--resume", "--set", f"model.name={name}")
    assert resumed.exit_code == 0 and imported.exists()


def test_export_report_and_verify_import_nothing(received, tmp_path):
    folder, _, imported = received
    model = fedseal.export(folder, 0, tmp_path / "model.safetensors")
    assert cli("report", folder).exit_code == 0
    assert fedseal.verify(model, folder / "keys/client-0.key")
    assert not imported.exists()


@pytest.mark.parametrize("name", ["this:s", "timm:hf-hub:somebody/model", "timm:net.py:build"])
def test_modules_and_hubs_count_as_code(received, name):
    directory = RunDirectory(received[0])
    directory.save_experiment(directory.experiment_with(name))
    with pytest.raises(FedsealError, match="runs no code"):
        fedseal.attack(directory.path)
