"""Experiment files, and settings that break other tools: each runs, or is refused by name."""

import tomllib

import numpy as np
import pytest
from support import TINY_SANITIZER, run, sample, shares
from torch import nn

from fedseal import FedsealError
from fedseal.simulation.experiment.loading import PRESETS, load_experiment, parse_overrides, to_toml

FILE = '# Größe\nseed = 3\n[data]\npartition = "classes:4"\n[federation]\nlr = 0.02\n'


@pytest.mark.parametrize("preset", PRESETS)
def test_a_stored_experiment_reads_back_the_same(preset):
    experiment = load_experiment(preset)
    assert load_experiment(tomllib.loads(to_toml(experiment))) == experiment


@pytest.mark.parametrize("text", ["\ufeff" + FILE, FILE.replace("\n", "\r\n"), FILE.strip()])
def test_a_file_from_windows_reads_the_same(tmp_path, text):
    (tmp_path / "own.toml").write_bytes(text.encode())
    assert load_experiment(tmp_path / "own.toml") == load_experiment(tomllib.loads(FILE))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE.encode("utf-16"), "Save it as UTF-8"),
        (FILE.replace('"', "“").encode(), "straight quotes"),
        (FILE.replace("0.02", "0,02").encode(), "decimal point"),
        (b"version = 2", "Upgrade fedseal"),
        (b"#" * (2 << 20), "limit is 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "own.toml").write_bytes(content)
    with pytest.raises(FedsealError, match=message):
        load_experiment(tmp_path / "own.toml")


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "own.toml").write_text('data.source = "d.npz"\nmodel.name = "net.py:build"')
    experiment = load_experiment(tmp_path / "own.toml")
    assert experiment.data.source == str(tmp_path / "d.npz")
    assert experiment.model.name == f"{tmp_path / 'net.py'}:build"


def test_overrides_as_a_shell_passes_them():
    typed = ["model.head=[fc2, fc3]", "data.partition=classes:4", "data.max_per_client=none"]
    experiment = load_experiment("robwe", parse_overrides([*typed, "robwe.detector=none"]))
    assert experiment.model.head == ("fc2", "fc3") and experiment.data.partition == "classes:4"
    assert experiment.data.max_per_client is None and experiment.robwe.detector == "none"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"federation.round": 3}, "Did you mean 'federation.rounds'"),
        ({"rounds": 3}, "Did you mean 'federation.rounds'"),
        ({"model.head": ["fc_3"]}, "Did you mean 'fc3'"),
        ({"model.name": "resnet"}, "Did you mean 'resnet18'"),
        ({"model.name": "missing.py:build"}, "does not exist"),
        ({"data.source": "fashion_mnist"}, "Did you mean 'fashion-mnist'"),
        ({"data.partition": "dirichlet:0"}, "above 0"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "gpu"}, "not available"),
        ({"federation.clients": 7000}, "only 6000 training examples"),
        ({"federation.clients": 10**9}, "100000"),
        ({"federation.lr": float("nan")}, "federation.lr"),
        ({"federation.rounds": True}, "federation.rounds"),
        ({"robwe.bits": 1000}, "capacity of 640 weights is 320 bits"),
        ({"robwe.bits": 10**9}, "4096"),
        ({"robwe.layers": ["fc1"]}, "no trainable layer of the head"),
        ({"federation.clients": 5000}, "slices of 20 bits do not fit"),
    ],
    ids=str,
)
def test_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(FedsealError, match=message):
        run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_outputs_that_do_not_match_the_classes(tmp_path):
    with pytest.raises(FedsealError, match="7 outputs and the data has 10 classes"):
        run(tmp_path, model=nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.Linear(64, 7)))


@pytest.mark.parametrize("scheme", [{}, {"scheme.name": "local"}, TINY_SANITIZER])
def test_divergence_stops_the_run_without_a_model(tmp_path, scheme):
    with pytest.raises(FedsealError, match=r"diverged.*Lower federation\.lr"):
        run(tmp_path, scheme, {"federation.lr": 1e6})
    assert not (tmp_path / "models").exists()


@pytest.mark.slow
def test_a_dirichlet_that_redrawing_would_never_satisfy(tmp_path):
    images, labels = (part[:2000].numpy() for part in sample())
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    data = {"source": tmp_path / "d.npz", "partition": "dirichlet:0.02"}
    rows = run(tmp_path / "run", {"data": data, "federation": {"clients": 200, "fraction": 0.05}})
    assert len(rows["clients"]) == 200
    assert all(row["samples"] and row["verified"] for row in rows["clients"])


@pytest.mark.parametrize("engine", ["reference", "batched"])
def test_clients_with_one_image_a_short_batch_or_one_class(tmp_path, engine):
    data = shares([1, 3, 11, 40])
    data["datasets"][3].tensors[1].fill_(4)
    test = data["test"]
    test.tensors = tuple(part[test.tensors[1] != 4] for part in test.tensors)  # none for client 3
    summary = run(tmp_path, {"engine": engine}, **data)
    assert all(row["verified"] and 0 <= row["accuracy"] <= 1 for row in summary["clients"])
    assert not summary["flagged"]
