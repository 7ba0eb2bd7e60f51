"""Neither a secret nor the unmarked weights leave in a copy."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from release_support import files_in, fill, flat, nudged, weights
from support import ROOT, cli

import fedseal
from fedseal import FedsealError

TOKEN = "hf_" + "x" * 34
MODEL = {"model.safetensors": weights(), "config.json": {}, "vocab.txt": "token", "LICENSE": "MIT"}


def holds_unmarked(file):
    return weights()["0.weight"][0].numpy().tobytes() in file.read_bytes()


def test_only_what_is_known_to_be_needed_is_copied_and_the_rest_is_printed(vendor, tmp_path):
    unmarked = ["model.safetensors.bak", "__0_0.distcp", "w.hdf5", "weights", "optimizer.pt"]
    others = [".env", "token", "notes.txt", "aws_config.json", "server.key", "train.py"]
    folders = [".git/config.json", "logs/config.json", "checkpoint-5/pytorch_model.bin"]
    files = dict.fromkeys(unmarked + folders[2:], weights()) | dict.fromkeys(others, TOKEN)
    files |= dict.fromkeys(folders[:2], TOKEN) | {"patients.pt": {"x": torch.rand(200, 128)}}
    source = fill(tmp_path / "model", MODEL | files)
    fedseal.Fingerprinter(source / "keeper").issue(weights(5), "east")
    words = ["issue", source, "--to", "north", "--keys", vendor.keys, "--out", vendor.out]
    printed = cli(*words).stdout
    assert files_in(vendor.north) == MODEL.keys() and TOKEN not in printed
    expected = {*unmarked, *others, ".git/", "logs/", "checkpoint-5/", "keeper/", "patients.pt"}
    assert all(f"Left out {name} " in printed for name in expected)
    assert json.loads(cli(*words, "--json").stdout)["left_out"].keys() == expected


def test_of_a_run_only_the_global_model_is_issued(vendor, robwe):
    for source, name in (
        (robwe, "models/global.safetensors"),
        (robwe / "models", "global.safetensors"),
    ):
        release = vendor.issue(source)
        assert files_in(vendor.north) == {name}
        assert any("head-0" in name for name in release.left_out)
    assert vendor.named(vendor.north / name) == ("north",)
    with pytest.raises(FedsealError, match="private state"):
        vendor.issue(robwe / "checkpoint.safetensors")


def test_the_folder_of_a_server_or_a_keeper_is_refused(vendor, tmp_path):
    fedseal.Fingerprinter(tmp_path / "other").issue(weights(), "east")
    for folder in (tmp_path / "other", *(ROOT / "tests/stored/v1-parties").iterdir()):
        with pytest.raises(FedsealError):
            vendor.issue(shutil.copytree(folder, tmp_path / "copied" / folder.name))
    assert not vendor.out.exists()


def test_links_are_followed_into_a_cache_and_to_nothing_else(vendor, tmp_path):
    fill(tmp_path / "blobs", {"a" * 40: "{}", "b" * 64: weights(), "netrc": "password"})
    fill(tmp_path / "elsewhere", {"model.safetensors": weights(1)})
    (source := tmp_path / "snapshot").mkdir()
    links = {"config.json": "a" * 40, "pytorch_model.bin": "b" * 64, "vocab.txt": "netrc"}
    for name, blob in links.items():
        (source / name).symlink_to(f"../blobs/{blob}")
    (source / "more").symlink_to(tmp_path / "elsewhere")
    (source / "loop").symlink_to(source)
    assert vendor.issue(source).left_out.keys() == {"vocab.txt", "more/", "loop/"}
    assert files_in(vendor.north) == {"config.json", "pytorch_model.bin"}
    assert not any(file.is_symlink() for file in vendor.north.iterdir())
    assert holds_unmarked(tmp_path / "blobs" / ("b" * 64))
    (tmp_path / "blobs" / ("a" * 40)).unlink()
    with pytest.raises(FedsealError, match="link to a missing file"):
        vendor.issue(source)


def test_the_code_that_the_settings_name_is_copied(vendor, tmp_path):
    code = {"modeling_x.py": "from .layers import Block", "layers.py": ""}
    files = MODEL | code | {"config.json": {"auto_map": {"AutoModel": "modeling_x.Model"}}}
    vendor.issue(fill(tmp_path / "model", files | {"train.py": ""}))
    assert files_in(vendor.north) == files.keys()


def test_a_token_in_a_needed_file_is_refused_and_not_repeated(vendor, tmp_path):
    files = MODEL | {"tokenizer_config.json": {"use_auth_token": TOKEN}}
    with pytest.raises(FedsealError, match=r"tokenizer_config.json holds an access") as raised:
        vendor.issue(fill(tmp_path / "model", files))
    assert TOKEN not in str(raised.value) and not vendor.out.exists()


def averaging_optimiser():
    parameters = [torch.nn.Parameter(tensor) for tensor in weights().values()]
    optimiser = torch.optim.ASGD(parameters, lambd=0)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()
    return optimiser.state_dict()


TRAINING_STATE = {
    "ASGD": averaging_optimiser,
    "a list of optimisers": lambda: [averaging_optimiser()],
    "an optimiser's state alone": lambda: averaging_optimiser()["state"],
    "master weights by number": lambda: dict(enumerate(weights().values())),
    "master weights": lambda: list(weights().values()),
    "flat": lambda: flat(weights()),
    "flat in NumPy": lambda: flat(weights()).numpy(),
    "flat in Python": lambda: flat(weights()).tolist(),
    "flat in pieces": lambda: {"shadow": list(flat(weights()).clone().split(100))},
    "flat by name": lambda: {name: t.flatten() for name, t in weights().items()},
    "bytes": lambda: flat(weights()).numpy().tobytes(),
}


@pytest.mark.parametrize("kind", TRAINING_STATE)
def test_a_checkpoint_loses_whatever_repeats_the_weights(kind, vendor, tmp_path):
    beside = {"epoch": 3, "best": np.float64(0.9), "data": Path("data"), "mean": [0.5] * 30}
    checkpoint = {"state_dict": weights(), "extra": TRAINING_STATE[kind](), **beside}
    torch.save(checkpoint, source := tmp_path / "last.ckpt")
    release = vendor.issue(source)
    found = torch.load(copy := release.copies["north"], weights_only=False)
    assert vendor.named(found.pop("state_dict")) == ("north",) and found == beside
    assert not holds_unmarked(copy)
    assert (
        all(name.startswith("last.ckpt: extra") for name in release.left_out) and release.left_out
    )


def test_weights_are_marked_wherever_they_lie_in_a_checkpoint(vendor, tmp_path):
    deep = {"a": {"b": {"c": {"d": {"e": {"f": weights()}}}}}}
    arrays = {name: tensor.numpy() for name, tensor in weights().items()}
    checkpoint = {"model": weights(), "arrays": arrays, "args": Namespace(best=weights()), **deep}
    torch.save(checkpoint, source := tmp_path / "last.pt")
    assert not holds_unmarked(copy := vendor.issue(source).copies["north"])
    assert vendor.named(torch.load(copy, weights_only=False)["arrays"]) == ("north",)


def test_optimiser_state_among_a_safetensors_files_names_is_left_out(vendor, tmp_path):
    state = {"optimizer.state.0.ax": weights()["0.weight"]}
    release = vendor.issue(fill(tmp_path / "model", {"model.safetensors": weights() | state}))
    assert release.left_out == {"model.safetensors: optimizer.state.0.ax": "optimiser state"}
    assert not holds_unmarked(vendor.north / "model.safetensors")


def test_a_view_does_not_take_its_storage_along(vendor, tmp_path):
    storage = torch.cat([flat(weights()), torch.zeros(64)])
    torch.save(weights() | {"2.bias": storage[-64:]}, source := tmp_path / "model.pt")
    assert holds_unmarked(source) and not holds_unmarked(vendor.issue(source).copies["north"])


def test_unmarked_weights_inside_a_state_dict_are_refused_and_other_vectors_kept(vendor, tmp_path):
    average = nudged(weights())
    for extra in ({"ema": flat(average)}, {"ema": average["0.weight"].flatten()}):
        with pytest.raises(FedsealError, match=r"tensor ema .* Save the model without it"):
            vendor.issue(fill(tmp_path / "model", {"model.safetensors": weights() | extra}))
    assert not list(vendor.out.iterdir())
    vendor.issue(
        fill(tmp_path / "model", {"model.safetensors": weights() | {"t": torch.rand(30000)}})
    )


def test_a_checkpoint_keeps_its_options_without_their_credentials(vendor, tmp_path):
    options = Namespace(lr=0.1, hub_token="abc", note=f"login {TOKEN}", pad_token="<pad>")
    torch.save({"model": weights(), "opt": options}, source := tmp_path / "last.pt")
    found = torch.load(vendor.issue(source).copies["north"], weights_only=False)
    assert found["opt"] == Namespace(lr=0.1, pad_token="<pad>")


def test_a_copy_is_no_more_readable_than_its_original(vendor, tmp_path):
    source = fill(tmp_path / "model", MODEL | {"extra/head.pt": weights(1)})
    modes = {"model.safetensors": 0o640, "vocab.txt": 0o600, "extra/head.pt": 0o600, "extra": 0o700}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    for _ in range(2):
        vendor.issue(source)
        assert {name: (vendor.north / name).stat().st_mode & 0o777 for name in modes} == modes
