"""Every set of weights in a folder or an archive is tested, and each counts as a try."""

import gc
import shutil
import tarfile
import tempfile
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 48)).state_dict()


def folder_with(folder, decoy, place, weights):
    (folder / place).parent.mkdir(parents=True, exist_ok=True)
    save_file(decoy, folder / "model.safetensors")
    torch.save(weights, folder / place)
    torch.save(nn.Conv2d(3, 8, 3).state_dict(), folder / "another-architecture.pt")
    (folder / "training_args.bin").write_text("not weights")
    return folder


PLACES = ["pytorch_model.bin", "old/run/7/last.ckpt", "notes", ".hidden/a.bak", "optimizer.pt"]


@pytest.mark.parametrize("place", PLACES)
def test_a_leak_beside_an_unmarked_model_is_traced(tmp_path, place):
    keeper, weights = fedseal.Fingerprinter(tmp_path / "keys"), network()
    copies = {name: keeper.issue(weights, to=name) for name in ("north", "south")}
    leak = folder_with(tmp_path / "leak", weights, place, copies["south"])
    assert fedseal.trace(leak, tmp_path / "keys").recipients == ("south",)
    clean = folder_with(tmp_path / "clean", weights, place, network())
    assert fedseal.trace(clean, tmp_path / "keys").recipients == ()


@pytest.mark.parametrize("packing", [None, "zip", "tar", "gztar"])
def test_a_mark_beside_an_unmarked_model_verifies_and_both_count(mark_in, tmp_path, packing):
    own, stranger = mark_in(marked := network(), "2.weight")
    suspect = folder_with(tmp_path / "model", network(), "sub/pytorch_model.bin", marked)
    if packing:
        suspect = shutil.make_archive(tmp_path / "packed", packing, tmp_path, "model")
    verdict = fedseal.verify(suspect, own)
    assert (verdict.tries, verdict.p_value) == (2, pytest.approx(2 * 0.5**64, rel=1e-9, abs=0))
    assert not fedseal.verify(suspect, stranger)


def test_a_challenge_is_put_to_each_set(challenged, tmp_path):
    (own, model), (_, plain) = challenged(1), challenged(2)
    folder_with(tmp_path, plain.state_dict(), "pytorch_model.bin", model.state_dict())
    verdict = fedseal.verify(tmp_path, own, model=plain)
    assert (verdict.matches, verdict.tries) == (64, 2)


def test_a_model_at_the_top_of_a_checkpoint_is_not_hidden_by_its_state_dict(mark_in):
    own, _ = mark_in(marked := network(), "2.weight")
    assert fedseal.verify({"state_dict": network(), **marked}, own).tries == 2
    assert fedseal.verify({"a": [[[[[[marked]]]]]], "state_dict": network()}, own)


@pytest.mark.parametrize("name", ["tf_model.h5", "model.gguf", "pytorch_model.bin", "nan.pt"])
def test_weights_that_cannot_be_read_leave_a_doubt(mark_in, tmp_path, name):
    own, stranger = mark_in(marked := network(), "2.weight")
    keeper = fedseal.Fingerprinter(tmp_path / "keys")
    keeper.issue(marked, to="north")
    folder = folder_with(
        tmp_path / "m", marked, name, {"2.weight": torch.full((48, 96), torch.nan)}
    )
    if name != "nan.pt":
        (folder / name).write_bytes(b"another format")
    assert fedseal.verify(folder, own)
    for check, keys in ((fedseal.verify, stranger), (fedseal.trace, tmp_path / "keys")):
        with pytest.raises(CannotCheck, match=f"NaN|{name}"):
            check(folder, keys)


def test_the_hash_covers_the_other_sets_and_one_model_must_be_named_where_one_is_meant(tmp_path):
    for name in "ab":
        torch.save(network(), tmp_path / f"{name}.pt")
    before = open_suspect(tmp_path).sha256
    torch.save(network(), tmp_path / "b.pt")
    assert open_suspect(tmp_path).sha256 != before
    with pytest.raises(CannotCheck, match="several models"):
        open_suspect(tmp_path).require_weights()


def test_an_archive_writes_only_in_its_temporary_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    save_file(weights := network(), tmp_path / "w")
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        archive.add(tmp_path / "w", "../../escaped.safetensors")
    (found,) = open_suspect(tmp_path / "odd.tar").copies(weights)
    gc.collect()
    assert torch.equal(found["0.weight"], weights["0.weight"])
    del found
    gc.collect()
    assert {file.name for file in tmp_path.rglob("*")} == {"scratch", "w", "odd.tar"}
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.bin", bytes(65 << 20))
    with pytest.raises(CannotCheck, match="expands to"):
        open_suspect(tmp_path / "large.zip")
