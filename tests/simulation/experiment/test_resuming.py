"""A run is resumed as itself, or not at all."""

import shutil

import pytest
import torch
from support import cli, run, shares, stored_bytes
from torch import nn

import fedseal
from fedseal import FedsealError

SMALL = {"federation": {"clients": 2, "rounds": 1, "head_epochs": 1}, "data.max_per_client": 10}
MORE = {"federation.rounds": 2}
SECRET = {"scheme.research_keys": False}


def test_the_runs_own_file_cannot_be_edited_to_other_settings(tmp_path):
    run(tmp_path, SMALL)
    file = tmp_path / "experiment.toml"
    text = file.read_text().replace("rounds = 1", "rounds = 2")
    file.write_text(text.replace("lr = 0.01", "lr = 0.02"))
    refused = cli("run", file, "--out", tmp_path, "--resume")
    assert refused.exit_code == 2 and "federation.lr was 0.01" in " ".join(refused.output.split())
    file.write_text(text)
    assert run(tmp_path, SMALL, MORE, resume=True)["rounds"] == 2


def test_a_checkpoint_with_a_zeroed_block_is_refused(tmp_path):
    run(tmp_path, SMALL)
    file = tmp_path / "checkpoint.safetensors"
    content = bytearray(file.read_bytes())
    content[-8192:-4096] = bytes(4096)
    file.write_bytes(content)
    with pytest.raises(FedsealError, match="checksum does not match"):
        run(tmp_path, SMALL, MORE, resume=True)


@pytest.mark.parametrize(
    ("other", "message"), [({}, "from another run"), ({"seed": 1}, "seed was 1 and is now 0")]
)
def test_another_runs_checkpoint_is_refused(tmp_path, other, message):
    run(tmp_path / "own", SMALL, SECRET)
    run(tmp_path / "other", SMALL, SECRET, other)
    shutil.copy(tmp_path / "other/checkpoint.safetensors", tmp_path / "own")
    before = stored_bytes(tmp_path / "own")
    with pytest.raises(FedsealError, match=message):
        run(tmp_path / "own", SMALL, SECRET, resume=True)
    assert stored_bytes(tmp_path / "own") == before


def test_changed_labels_are_refused(tmp_path):
    data, whole = shares([60, 60]), {"data.max_per_client": None}
    run(tmp_path, SMALL, whole, **data)
    labels = data["datasets"][0].tensors[1]
    labels[0] = (labels[0] + 1) % 10
    with pytest.raises(FedsealError, match=r"labels or classes, .* are not those"):
        run(tmp_path, SMALL, whole, MORE, resume=True, **data)


def test_frozen_tensors_are_those_that_the_run_began_with(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        first = nn.Linear(784, 32).requires_grad_(False)
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), first, nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 10))

    run(tmp_path / "whole", SMALL, MORE, model=build(1))
    run(tmp_path / "resumed", SMALL, model=build(1))
    run(tmp_path / "resumed", SMALL, MORE, resume=True, model=build(2))
    assert stored_bytes(tmp_path / "resumed") == stored_bytes(tmp_path / "whole")


def test_fingerprints_and_a_server_optimiser_resume_to_the_same_bytes(tmp_path):
    both = {"fingerprint.enabled": True, "aggregation.name": "fedadam"}
    run(tmp_path / "whole", SMALL, both, MORE)
    run(tmp_path / "resumed", SMALL, both)
    run(tmp_path / "resumed", SMALL, both, MORE, resume=True)
    assert stored_bytes(tmp_path / "resumed/models") == stored_bytes(tmp_path / "whole/models")


def test_an_exported_head_is_for_its_owner_alone(tmp_path):
    run(tmp_path / "run", SMALL)
    exported = fedseal.export(tmp_path / "run", 0, tmp_path / "own.safetensors")
    assert exported.stat().st_mode & 0o777 == 0o600


def test_a_setting_for_unclear_data_cannot_change_either(tmp_path):
    run(tmp_path, SMALL)
    with pytest.raises(FedsealError, match=r"data\.pixel_max was None"):
        run(tmp_path, SMALL, MORE, {"data.pixel_max": 300}, resume=True)


def test_a_setting_that_only_lifts_a_refusal_may_be_added(tmp_path):
    run(tmp_path, SMALL)
    lifted = {"subfolders": "merge", "unseen_classes": "keep", "uneven_scales": "keep"}
    assert run(tmp_path, SMALL, MORE, {"data": lifted}, resume=True)["rounds"] == 2
