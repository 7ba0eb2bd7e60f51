"""The keeper lists who was sent what and when, whichever way and whichever version sent it."""

import hashlib
import json
import shutil
from datetime import UTC, datetime

import pytest
from release_support import files_in, fill, weights
from support import ROOT, cli, run

import fedseal
from fedseal import FedsealError, Fingerprinter

STORED = ROOT / "tests/stored"
PIPELINE = {"model.safetensors": weights(), "vocab.txt": "a", "b/model.safetensors": weights(2, 80)}


def hashes_in(folder):
    return {n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in files_in(folder)}


def model(folder, seed):
    return fill(folder / f"model-{seed}", {"model.safetensors": weights(seed)})


def test_each_delivery_is_listed_once_with_its_label_time_and_files(vendor, tmp_path):
    began = datetime.now(UTC).replace(microsecond=0)
    source = fill(tmp_path / "pipeline", PIPELINE)
    vendor.issue(source, label="spring")
    first = hashes_in(vendor.north)
    assert vendor.issue(source, to="north").label == "spring"
    vendor.issue(model(tmp_path, 5), to="north")
    north, south, again, newer = ledger = fedseal.copies(vendor.keys)
    assert [(d.recipient, d.label, d.is_resend) for d in ledger] == [
        ("north", "spring", False),
        ("south", "spring", False),
        ("north", "spring", True),
        ("north", None, False),
    ]
    assert began <= north.time <= newer.time <= datetime.now(UTC) and not ledger.other_files
    assert north.files == again.files == first != south.files == hashes_in(vendor.out / "south")
    assert newer.files == hashes_in(vendor.north) and len(north.models) == 2
    stored = {file.stem for file in (vendor.keys / "models").iterdir()}
    assert stored == {*north.models, *newer.models}
    assert fedseal.trace(vendor.north, vendor.keys).leaks[0].model_id in newer.markings
    assert list(fedseal.copies(vendor.keys, to="south")) == [south]


def test_a_refused_release_is_no_delivery(vendor, tmp_path):
    fill(vendor.north, {"model.safetensors": weights(7)})
    with pytest.raises(FedsealError, match="Move it away"):
        vendor.issue(model(tmp_path, 0))
    assert not fedseal.copies(vendor.keys)


def test_tensors_are_listed_by_round_and_a_repeatable_experiment_has_no_times(tmp_path):
    for folder, secret in (("real", None), ("experiment", b"seed" * 8)):
        keeper = Fingerprinter(tmp_path / folder, secret=secret)
        keeper.issue(weights(), "north", round=4, label="pilot")
        keeper.issue(weights(), "north", round=5)
    first, second = fedseal.copies(tmp_path / "real")
    assert (first.round, second.round, second.label, second.is_resend) == (4, 5, "pilot", True)
    assert first.time and not first.files and not first.is_resend
    (only,) = fedseal.copies(tmp_path / "experiment")
    assert only.time is None and only.models == first.models


def test_a_federation_lists_one_delivery_for_each_client_and_round(tmp_path):
    real = {"fingerprint.enabled": True, "scheme.research_keys": False}
    run(tmp_path, real, {"model.name": "mlp", "model.width": 64, "federation.clients": 2})
    ledger = fedseal.copies(tmp_path)
    expected = [(number, f"client-{client}") for number in (1, 2, 3) for client in (0, 1)]
    assert [(d.round, d.recipient) for d in ledger] == expected
    assert all(d.time and not d.is_resend for d in ledger)


def test_a_stored_ledger_is_listed_whole_and_its_claim_states_the_delivery():
    stored = STORED / "ledger-v3"
    north, south, again, in_round = fedseal.copies(stored / "keys")
    assert (north.label, again.is_resend, in_round.round) == ("spring", True, 7)
    assert south.files == hashes_in(stored / "south") and south.time.year == 2026
    finding = fedseal.judge(stored / "leak.claim", stored / "south")
    assert finding.conclusive and f"“spring” at {south.time:%Y-%m-%d %H:%M:%S}" in str(finding)
    assert finding.rulings[0].particulars.recipients == {"south": "South Clinic Ltd"}


def test_the_last_release_has_its_latecomers_and_not_those_of_an_older_one(vendor, tmp_path):
    with pytest.raises(FedsealError, match="no earlier release"):
        vendor.issue(model(tmp_path, 0), to=(), to_last=True)
    vendor.issue(model(tmp_path, 0))
    vendor.issue(model(tmp_path, 1), to="north")
    vendor.issue(model(tmp_path, 1), to="east")
    vendor.issue(model(tmp_path, 0), to="south")
    release = vendor.issue(model(tmp_path, 2), to="west", to_last=True)
    assert set(release.copies) == {"north", "east", "west"}


def test_the_commands_print_the_strength_the_next_steps_and_the_list(vendor, tmp_path):
    fill(tmp_path, {"names.txt": "north\n[bold]south\n"})
    places = ["--keys", vendor.keys, "--out", vendor.out, "--to-file", tmp_path / "names.txt"]
    said = cli("issue", model(tmp_path, 0), *places, "--label", "v1", "--strength", 0.07).stdout
    assert "Strength of model.safetensors: 0.07." in said and "fedseal copies --keys" in said
    listed = json.loads(cli("copies", "--keys", vendor.keys, "--json").stdout)["deliveries"]
    assert [row["recipient"] for row in listed] == ["north", "[bold]south"]
    assert listed[0]["files"] == hashes_in(vendor.north) and listed[0]["label"] == "v1"
    text = cli("copies", "--keys", vendor.keys).stdout
    assert f"{listed[1]['files']['model.safetensors']}  model.safetensors" in text
    assert listed[0]["models"][0] in text and "2 deliveries to 2 recipients." in text
    assert "Did you mean 'north'" in cli("copies", "--keys", vendor.keys, "--to", "nort").stderr
    assert cli("copies", "--keys", vendor.out).exit_code == 2


@pytest.mark.parametrize("stored", ["v2", "v3"])
def test_an_older_keeper_lists_its_copies_without_times(stored):
    keys = STORED / stored / "fingerprints/keys"
    ledger = fedseal.copies(keys)
    assert [(d.recipient, d.round, d.time) for d in ledger][:2] == [
        ("north", 1, None),
        ("south", 1, None),
    ]
    assert all((keys / f"models/{d.models[0]}.safetensors").exists() for d in ledger)
    assert "time not recorded" in str(ledger)


def test_an_older_keepers_files_are_listed_and_tied_to_a_delivery_only_if_sure(vendor, tmp_path):
    shutil.copytree(STORED / "written-v1", tmp_path, dirs_exist_ok=True)
    (old,) = fedseal.copies(vendor.keys)
    assert old.files == hashes_in(vendor.north)
    vendor.issue(model(tmp_path, 1), to=(), to_last=True)
    ledger = fedseal.copies(vendor.keys)
    assert ledger.deliveries[1].files == hashes_in(vendor.north)
    assert dict(ledger.other_files["north"]) == old.files and old.files["vocab.txt"] in str(ledger)
