"""A request, a parcel, a claim and a disclosure as first written. They are never made again."""

import shutil

import pytest
from support import ROOT

import fedseal

SOUTH = {"south": "b792f4c7a937bc1cc4c8dbf1ebb6941d94453ef6bf9a19376772dd1a534a8de0"}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/parcels-v1", tmp_path / "stored")


def test_a_parcel_opens_to_the_same_copy_and_its_claim_is_proved(stored):
    copy = fedseal.unpack(stored / "south.parcel", stored / "south.secret", stored / "again").copy
    assert copy.read_bytes() == (stored / "copy.safetensors").read_bytes()
    finding = fedseal.judge(stored / "leak.claim", copy, recipient_keys=SOUTH)
    assert finding.conclusive and not finding.rests_on_keeper
    assert fedseal.claim(copy, stored / "new.claim", keys=stored / "keys").recovered == ("south",)


def test_a_disclosure_still_clears(stored):
    claim, suspect = stored / "staged.claim", stored / "staged.safetensors"
    assert fedseal.judge(claim, suspect, recipient_keys=SOUTH).rests_on_keeper
    answer = stored / "south.disclosure"
    assert not fedseal.judge(claim, suspect, recipient_keys=SOUTH, disclosures=answer)


def test_a_request_that_waited_is_answered(stored):
    model = next(stored.glob("keys/models/*[0-9a-f].safetensors"))
    model = shutil.copy(model, stored / "model.safetensors")
    parcel = fedseal.issue_parcels(
        model, stored / "north.request", stored / "keys", stored / "sent"
    )
    copy = fedseal.unpack(parcel.copies["north"], stored / "north.secret", stored / "north").copy
    assert fedseal.trace(copy, stored / "keys").recipients == ("north",)
