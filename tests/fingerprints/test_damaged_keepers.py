"""A keeper's folder that has lost part of its record or of its models."""

import pytest
import torch
from support import assert_close

import fedseal
from fedseal import CannotCheck, FedsealError, Fingerprinter
from fedseal.fingerprints.folder import KeeperFolder


def releases(count):
    return [torch.nn.Linear(64, 64).state_dict() for _ in range(count)]


def test_a_record_from_an_old_backup_is_noticed_and_can_be_mended(tmp_path):
    keeper, (first, second) = Fingerprinter(tmp_path), releases(2)
    early = keeper.issue(first, to="north")
    backup = (tmp_path / "record.jsonl").read_bytes()
    late = keeper.issue(second, to="south")
    (tmp_path / "record.jsonl").write_bytes(backup)
    with pytest.raises(CannotCheck, match="old backup"):
        fedseal.trace(late, tmp_path)
    found = fedseal.trace(early, tmp_path)
    assert found.recipients == ("north",) and "old backup" in found.unchecked[0]
    assert_close(Fingerprinter(tmp_path).issue(second, to="south"), late, 0)
    assert fedseal.trace(late, tmp_path).recipients == ("south",)


@pytest.mark.parametrize("others", range(4))
def test_an_open_keeper_writes_nothing_into_a_record_that_was_replaced(tmp_path, others):
    keeper, (weights,), record = Fingerprinter(tmp_path), releases(1), tmp_path / "record.jsonl"
    keeper.issue(weights, to="north")
    backup = record.read_bytes()
    keeper.issue(weights, to="south")
    record.write_bytes(backup)
    for number in range(others):  # the first line is as long as the lost one
        Fingerprinter(tmp_path).issue(weights, to=f"site{number}")
    before = record.read_bytes()
    with pytest.raises(FedsealError, match="replaced while it was open"):
        keeper.issue(weights, to="west")
    assert record.read_bytes() == before and len(KeeperFolder(tmp_path).recipients) == 1 + others


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_model_stops_only_the_traces_that_need_it(tmp_path, lost):
    keeper = Fingerprinter(tmp_path)
    copies = [keeper.issue(weights, to=name) for weights, name in zip(releases(3), "abc")]
    list(KeeperFolder(tmp_path).models.values())[lost].path.unlink()
    with pytest.raises(CannotCheck, match="missing or damaged"):
        fedseal.trace(copies[lost], tmp_path)
    for place in {0, 1, 2} - {lost}:
        found = fedseal.trace(copies[place], tmp_path)
        assert found.recipients == ("abc"[place],) and "missing" in found.unchecked[0]
