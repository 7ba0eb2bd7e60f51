"""A copy replaces the one before it whole, and never a file of the user's or another's copy."""

import shutil
from pathlib import Path

import pytest
from release_support import files_in, fill, weights
from support import ROOT

import fedseal
from fedseal import FedsealError

FIRST = {"model.safetensors": weights(), "vocab.txt": "a", "head/model.safetensors": weights(2, 80)}
SECOND = {"pytorch_model.bin": weights(1), "config.json": {}}


def snapshot(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def test_a_second_release_leaves_nothing_of_the_first_and_all_of_the_users(vendor, tmp_path):
    vendor.issue(fill(tmp_path / "first", FIRST))
    fill(vendor.north, {"contract/signed.pdf": "mine"})
    south = snapshot(vendor.out / "south")
    vendor.issue(fill(tmp_path / "second", SECOND), to="north")
    assert files_in(vendor.north) == {*SECOND, "contract/signed.pdf"}
    assert not (vendor.north / "head").exists() and snapshot(vendor.out / "south") == south
    assert vendor.named(vendor.north) == ("north",)
    assert {entry.name for entry in vendor.out.iterdir()} == {"north", "south"}


@pytest.mark.parametrize(
    "own", [{"model.safetensors": weights(7)}, {"config.json": "mine"}, {"kept/vocab.txt": "a"}]
)
def test_a_file_of_the_users_that_would_be_lost_or_loaded_stops_everything(own, vendor, tmp_path):
    vendor.issue(fill(tmp_path / "first", FIRST))
    fill(vendor.out / "south", own)
    before = snapshot(vendor.out)
    with pytest.raises(FedsealError, match="Move it away"):
        vendor.issue(fill(tmp_path / "second", SECOND))
    assert snapshot(vendor.out) == before


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_mixes_no_releases_and_the_next_use_cleans_up(
    renames, vendor, tmp_path, monkeypatch
):
    vendor.issue(fill(tmp_path / "first", FIRST))
    fill(vendor.north, {"notes.txt": "mine", ".partialab12_x9z/0": "left by fedseal 0.1"})
    source, rename, remaining = fill(tmp_path / "second", SECOND), Path.rename, [0] * renames

    def rename_until_killed(path, target):
        if not remaining:
            monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
            raise KeyboardInterrupt
        remaining.pop()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_until_killed)
    with pytest.raises(KeyboardInterrupt):
        vendor.issue(source)
    monkeypatch.undo()
    for name in ("north", "south"):
        present = files_in(vendor.out / name) - {"notes.txt"}
        assert present == FIRST.keys() or present <= SECOND.keys()
    vendor.issue(source)
    assert files_in(vendor.north) == {*SECOND, "notes.txt"}
    assert not list(vendor.out.rglob(".partial*"))


def test_a_stored_list_of_written_files_is_still_obeyed(vendor, tmp_path):
    shutil.copytree(ROOT / "tests/stored/written-v1", tmp_path, dirs_exist_ok=True)
    vendor.issue(fill(tmp_path / "second", SECOND))
    assert files_in(vendor.north) == SECOND.keys()


def test_copies_inside_the_models_folder_go_to_no_later_recipient(vendor, tmp_path):
    source = fill(tmp_path / "model", SECOND)
    fedseal.issue(source, "north", vendor.keys, source / "a")
    for name in ("south", "west"):
        copy = fedseal.issue(source, name, vendor.keys, source / "b").copies[name]
        assert files_in(copy) == SECOND.keys()


@pytest.mark.parametrize(
    "names", [("lakeview", "Lakeview"), ("Süd", "SÜD"), ("ofﬁce", "office"), ("Inc", "Inc.")]
)
def test_names_that_a_file_system_may_confuse_never_share_a_folder(names, vendor, tmp_path):
    source = fill(tmp_path / "model", SECOND)
    with pytest.raises(FedsealError, match="would share a folder"):
        vendor.issue(source, to=names)
    vendor.issue(source, to=names[0])
    before = snapshot(vendor.out)
    with pytest.raises(FedsealError, match="would share a folder"):
        vendor.issue(source, to=names[1])
    assert snapshot(vendor.out) == before


def test_a_recipients_folder_that_is_anothers_is_refused(vendor, tmp_path):
    vendor.issue(source := fill(tmp_path / "model", SECOND), to="north")
    (vendor.out / "south").symlink_to(vendor.north)
    shutil.copytree(vendor.north, vendor.out / "west")
    for name in ("south", "west"):
        with pytest.raises(FedsealError, match="Move it away"):
            vendor.issue(source, to=name)
    assert vendor.named(vendor.north) == ("north",)


def test_what_cannot_be_written_leaves_no_file(vendor, tmp_path):
    quantised = Path(__file__).parents[2] / "formats/quantised/quanto-int8.safetensors"
    source = fill(tmp_path / "north", {"model.onnx": "x", **SECOND})
    for model, out, cause in (
        (source / "model.onnx", vendor.out, "cannot write"),
        (quantised, vendor.out, "plain floats"),
        (source, source, "holds the model itself"),
        (source / "pytorch_model.bin", tmp_path, "would hold the keys or the model"),
    ):
        with pytest.raises(FedsealError, match=cause):
            fedseal.issue(model, "north", vendor.keys, out)
    assert files_in(tmp_path) == {f"north/{name}" for name in ("model.onnx", *SECOND)}
