"""`issue` writes a large model in pieces, and no command's memory grows with the model."""

import hashlib
import shutil
import sys
import zipfile
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from large_support import measured, write_model
from safetensors.torch import load_file, save_file

import fedseal
from fedseal.errors import FedsealError
from fedseal.fingerprints.offsets import NoiseStream, noise, with_offset
from fedseal.fingerprints.release_marking import Marker
from fedseal.formats.files import checkpoint
from fedseal.formats.writing import destination, model_file
from fedseal.progress import reporting


@pytest.fixture
def model(tmp_path):
    save_file({"fc.weight": torch.randn(1500, 1500).bfloat16()}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_copy_made_in_pieces_is_the_one_made_whole(model, tmp_path):
    release = fedseal.issue(model, "north", tmp_path / "keys", tmp_path / "out")
    whole = fedseal.Fingerprinter(tmp_path / "keys").issue(load_file(model), "north")
    assert torch.equal(load_file(release.copies["north"])["fc.weight"], whole["fc.weight"])
    assert not torch.equal(whole["fc.weight"], load_file(model)["fc.weight"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_an_offset_follows_its_formula_across_the_ends_of_the_buffers(dtype):
    unmarked = torch.randn(300_001).to(dtype)
    offset = noise(bytes(32), "model", "tensor", len(unmarked)) * 0.02 * unmarked.float()
    copy = with_offset(unmarked, 0.02, NoiseStream(bytes(32), "model", "tensor"), True)
    assert copy.dtype == dtype and torch.equal(copy, (unmarked + offset).to(dtype))


def test_a_copy_is_hashed_without_being_read_again(model, tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "hash_of_files", pytest.fail)
    release = fedseal.issue(model, ["north", "south"], tmp_path / "keys", tmp_path / "out")
    written = destination.written_files(tmp_path / "keys")
    for name, copy in release.copies.items():
        assert written[name] == [(copy.name, hashlib.sha256(copy.read_bytes()).hexdigest())]


def test_a_checkpoint_written_in_pieces_has_the_bytes_that_torch_writes(tmp_path, monkeypatch):
    flat, tied = torch.randn(40_000), torch.randn(1200, 1000).half()
    state = {"a.weight": tied, "b.weight": tied, "c.weight": flat[100:10_100].view(100, 100)}
    state |= {"d.weight": torch.nn.Parameter(torch.randn(90, 80).T), "steps": torch.tensor(3)}
    state |= {"e.bias": torch.zeros(0), "f.weight": np.random.randn(60, 50)}
    torch.save({"model": state, "options": Namespace(rate=0.1)}, tmp_path / "model.pt")

    def issued(out):
        release = fedseal.issue(tmp_path / "model.pt", "north", tmp_path / "keys", tmp_path / out)
        return release.copies["north"]

    whole = issued("whole")
    monkeypatch.setattr(checkpoint, "MOST_BYTES_LOADED", 0)
    monkeypatch.setattr(model_file, "MOST_BYTES_LOADED", 0)
    monkeypatch.setattr(model_file, "_values_of", pytest.fail)
    in_pieces = issued("pieces")
    assert in_pieces.read_bytes() == whole.read_bytes()
    assert zipfile.ZipFile(in_pieces).testzip() is None
    assert fedseal.trace(in_pieces, tmp_path / "keys").recipients == ("north",)


def test_a_disk_without_room_is_refused_before_anything_is_written(model, tmp_path, monkeypatch):
    free = SimpleNamespace(free=2.5 * model.stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(FedsealError, match=r"too little room.* 13\.5 MB are needed"):
        fedseal.issue(model, ["north", "south"], tmp_path / "keys", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [model]
    fedseal.issue(model, "north", tmp_path / "keys", tmp_path / "out")
    fedseal.issue(model, ["east", "south"], tmp_path / "keys", tmp_path / "out")  # it is stored
    save_file({"fc.weight": torch.randn(1500, 1500).bfloat16()}, model)
    with pytest.raises(FedsealError, match="too little room"):
        fedseal.issue(model, ["east", "south"], tmp_path / "keys", tmp_path / "out")
    assert len(list(tmp_path.glob("keys/models/*.safetensors"))) == 1


def test_a_model_that_changes_meanwhile_leaves_no_copy(model, tmp_path, monkeypatch):
    changes_for = Marker.changes_for

    def after_a_change(marker, *arguments):
        save_file({"fc.weight": torch.randn(1500, 1500).bfloat16()}, model)
        return changes_for(marker, *arguments)

    with monkeypatch.context() as changing:
        changing.setattr(Marker, "changes_for", after_a_change)
        with pytest.raises(FedsealError, match="changed while"):
            fedseal.issue(model, "north", tmp_path / "keys", tmp_path / "out")
    assert not list(tmp_path.glob("out/*")) and not list(tmp_path.glob("keys/models/*"))


def test_each_long_stage_reports_up_to_its_total(model, tmp_path, monkeypatch):
    monkeypatch.setattr("fedseal.progress._SHORTEST_REPORTED", 1)
    reports = []
    with reporting(lambda *report: reports.append(report)):
        fedseal.issue(model, ["north", "south"], tmp_path / "keys", tmp_path / "out")
    writing = [(done, total) for stage, done, total in reports if stage.startswith("Writing")]
    assert writing == [(done, 4) for done in range(5)]
    assert {stage.split()[0] for stage, _, _ in reports} == {"Hashing", "Storing", "Writing"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of memory from /proc.")
def test_memory_does_not_grow_with_a_model_or_its_largest_tensor(tmp_path):
    """The one matrix takes 260 MB, and a command that held or mapped it would show that."""
    model = write_model(tmp_path / "model", {"fc.weight": (32_000, 4096)})
    keys, claim, copy = ("--keys", tmp_path / "keys"), tmp_path / "leak.claim", tmp_path / "out/a"
    measures, output = measured(
        ["issue", model, "--to", "a", *keys, "--out", tmp_path / "out"],
        ["trace", copy, *keys],
        ["claim", copy, *keys, "--out", claim],
        ["judge", claim, "--suspect", copy],
    )
    assert [measure["code"] for measure in measures] == [0] * 4 and "TRACED to 1" in output
    assert max(measure["bytes"] for measure in measures) < 150e6
    assert claim.stat().st_size < 2e6
    shutil.rmtree(tmp_path)
