"""Stored runs with new registries, a keeper of fingerprints, and a timestamp authority."""

import shutil
from types import SimpleNamespace

import pytest
from notary import authorities, authority  # noqa: F401
from safetensors.torch import load_file, save_file
from support import ROOT

import fedseal
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import StartingModel
from fedseal.registry.keys import load_key
from fedseal.registry.registry import Registry

V1 = ROOT / "tests/stored/v1"


def _registered_anew(scheme, folder):
    shutil.copytree(V1 / scheme / "keys", folder / "keys")
    server, *own = (load_key(folder / f"keys/{n}.key") for n in ("server", "client-0", "client-1"))
    plain = V1 / scheme / f"models/{'global' if scheme == 'robwe' else 'undefended'}.safetensors"
    Registry.gather(
        server,
        map(Commitment.to, own),
        institutions={None: "Heart Consortium", 0: "North <b>Clinic</b> & Co"},
        starting_model=StartingModel.of(load_file(plain), "small-mlp"),
    ).save(folder / "registry.json")
    return SimpleNamespace(
        suspect=fedseal.export(V1 / scheme, 0, folder / "suspect.safetensors"),
        innocent=plain,
        registry=folder / "registry.json",
        options=["--key", folder / "keys/client-0.key", "--registry", folder / "registry.json"],
        keys=[server, *own],
    )


@pytest.fixture
def marked(tmp_path):
    """A RobWE client, and its model."""
    return _registered_anew("robwe", tmp_path / "robwe")


@pytest.fixture
def challenged(tmp_path):
    """A Sanitizer client, and the federation's model."""
    return _registered_anew("sanitizer", tmp_path / "sanitizer")


@pytest.fixture
def leaked(tmp_path):
    """A keeper of fingerprints, and the copy that one of its three recipients got."""
    folder, unmarked = tmp_path / "keeper", V1 / "robwe/models/global.safetensors"
    keeper = fedseal.Fingerprinter(folder)
    for name in ("north", "south", "west"):
        save_file(keeper.issue(load_file(unmarked), to=name), tmp_path / f"{name}.safetensors")
    return SimpleNamespace(
        suspect=tmp_path / "south.safetensors",
        innocent=tmp_path / "north.safetensors",
        folder=folder,
        options=["--keys", folder],
    )
