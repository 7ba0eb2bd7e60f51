import errno
import json
import os
import random
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
import torch
from support import ROOT, TINY, TINY_SANITIZER, cli, key, run, stored_bytes
from torch import nn

from fedseal import FedsealError
from fedseal.federation.server import Server
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import merged

THREE = {"federation": {"clients": 3, "fraction": 0.7, "rounds": 3}, "data.max_per_client": 20}
SCHEMES = {
    "robwe": {"adversary.fraction": 0.3, "robwe.detector": "statistical"},
    "sanitizer": TINY_SANITIZER,
}
SECRET = {"scheme.research_keys": False}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_killed_at_any_moment_it_ends_as_the_uninterrupted_run(tmp_path, scheme):
    settings = merged(TINY, THREE, SCHEMES[scheme])
    run(tmp_path / "whole", settings)
    command = [
        sys.executable,
        ROOT / "tests/simulation/experiment/killed.py",
        json.dumps(settings),
        tmp_path / "killed",
    ]
    stages = subprocess.check_output(command, text=True).splitlines()
    last_stage = "Relearning" if scheme == "sanitizer" else "Fitting heads"
    assert len(stages) >= 12 and {"Writing", "Written", last_stage} <= set(stages)
    for folder in (tmp_path / "killed").iterdir():
        run(folder, settings, resume=True)
        assert stored_bytes(folder) == stored_bytes(tmp_path / "whole"), folder.name


def failing_at(moment, error, otherwise):
    calls = count()

    def call(*arguments):
        if next(calls) == moment:
            raise error
        return otherwise(*arguments)

    return call


@pytest.mark.parametrize("moment", [2, 9, 13])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, moment):
    run(tmp_path / "whole", THREE)
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(os, "fsync", failing_at(moment, full, os.fsync))
    with pytest.raises(FedsealError, match="No space left"):
        run(tmp_path / "cut", THREE)
    run(tmp_path / "cut", THREE, resume=True)
    assert stored_bytes(tmp_path / "cut") == stored_bytes(tmp_path / "whole")


def test_after_ctrl_c_the_secret_keys_are_kept_and_each_round_is_logged_once(tmp_path, monkeypatch):
    (tmp_path / "own.toml").write_text(
        'data = { source = "sample", max_per_client = 20 }\nmodel.width = 8\n'
        "federation = { clients = 2, fraction = 1.0, rounds = 3 }"
    )
    words, folder = ["run", tmp_path / "own.toml", "--out", tmp_path / "run"], tmp_path / "run"
    monkeypatch.setattr(Server, "receive", failing_at(3, KeyboardInterrupt, Server.receive))
    stopped = cli(*words)
    assert stopped.exit_code == 130 and "--resume" in stopped.output
    keys = stored_bytes(folder / "keys")
    assert len(keys) == 3 and cli(*words, "--resume").exit_code == 0
    assert stored_bytes(folder / "keys") == keys
    assert [line["round"] for line in RunDirectory(folder).metrics()] == [1, 2, 3]


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_more_rounds_may_be_asked_for(tmp_path, scheme):
    run(tmp_path / "whole", scheme, {"federation.rounds": 3})
    run(tmp_path / "extended", scheme)
    run(tmp_path / "extended", scheme, {"federation.rounds": 3}, resume=True)
    assert stored_bytes(tmp_path / "extended") == stored_bytes(tmp_path / "whole")


def test_a_run_never_overwrites_another(tmp_path):
    run(tmp_path, SECRET)
    before = stored_bytes(tmp_path)
    for changes, resume, message in (
        ({}, False, "already holds a run"),
        ({"federation.lr": 0.5}, True, "federation.lr was 0.01 and is now 0.5"),
        ({"federation.rounds": 1}, True, "already trained 2 rounds"),
    ):
        with pytest.raises(FedsealError, match=message):
            run(tmp_path, SECRET, changes, resume=resume)
    with RunDirectory(tmp_path).locked(), pytest.raises(FedsealError, match="Another run"):
        run(tmp_path, SECRET, resume=True)
    assert stored_bytes(tmp_path) == before


def test_a_lost_key_is_not_quietly_replaced(tmp_path):
    run(tmp_path, SECRET)
    key(tmp_path).unlink()
    with pytest.raises(FedsealError, match="Restore any missing key"):
        run(tmp_path, SECRET, resume=True)
    assert not key(tmp_path).exists()


def test_secrets_never_come_from_the_seed_unless_asked(tmp_path):
    digests = {run(tmp_path / name, SECRET)["registry_digest"] for name in "ab"}
    assert len(digests) == 2
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("a/keys/*")} == {0o600}


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_the_same_seed_gives_the_same_bytes_whatever_ran_before(tmp_path, scheme, two_threads):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.Dropout(), nn.Linear(32, 10))
    for name, seed in (("first", 0), ("other", 1), ("second", 0)):
        torch.rand(3), random.random(), np.random.rand()
        before = random_states()
        run(tmp_path / name, scheme, {"seed": seed}, model=model)
        assert random_states() == before
    assert stored_bytes(tmp_path / "first") == stored_bytes(tmp_path / "second")
    assert stored_bytes(tmp_path / "first/models") != stored_bytes(tmp_path / "other/models")
