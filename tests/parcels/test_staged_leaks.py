"""A keeper who stages a leak is never upheld on anything but its own word."""

import random
import shutil

import pytest
from parcel_support import Parties
from release_support import weights
from safetensors.torch import load_file

import fedseal
from fedseal.parcels import packing, recovery
from fedseal.parcels.disclosing import readings_text
from fedseal.parcels.documents import MAX_DISCLOSURES, load_request, model_tag
from fedseal.parcels.protocol import BLOCKS, number_of
from fedseal.parcels.secret_file import load_secret
from fedseal.registry.keys import public_key


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    """Every search here is hopeless or needless, and a whole one takes half a second."""
    monkeypatch.setattr(recovery, "DOUBTFUL_BITS", 12)


@pytest.fixture
def parties(tmp_path):
    """South has unpacked its copy, and keeps it."""
    parties = Parties(tmp_path, weights())
    parties.copy = parties.deliver("south")
    return parties


def guessed():
    return [random.getrandbits(1) for _ in range(BLOCKS)]


def require_refuted(finding, cause):
    assert not finding.verified and finding.to_dict()["claims"][0]["refuted"] == ("south",)
    assert cause in finding.summary()[2] and finding.to_dict()["p_value"] is None


@pytest.mark.parametrize("versions", [1, 2], ids=["guessed bits", "the mean of both versions"])
def test_a_copy_with_other_bits_rests_on_the_keeper_and_a_disclosure_clears(parties, versions):
    bits = guessed()
    both = [parties.copy_with("south", own) for own in (bits, [1 - b for b in bits])][:versions]
    staged = {name: sum(copy[name] for copy in both) / versions for name in both[0]}
    if versions == 2:  # an exact mean shows no bit at all
        staged = {name: tensor.bfloat16() for name, tensor in staged.items()}
    filing = parties.claim(staged)
    assert filing.recipients == ("south",) and not filing.recovered
    unanswered = parties.judge(staged)
    assert unanswered.rests_on_keeper and not unanswered.conclusive
    assert "the keeper could have put it there" in unanswered.summary()[0]
    answer = parties.disclose("south", filing)
    require_refuted(parties.judge(staged, disclosures=answer.file), "clears it")
    parties.forge(number=number_of(bits).to_bytes(31, "little"))
    require_refuted(parties.judge(staged), "not the one in the request")


def test_a_request_of_the_keepers_own_is_not_the_recipients(parties):
    real = parties.public_keys
    staged = parties.deliver("south")
    assert parties.claim(staged).recovered == ("south",)
    assert parties.judge(staged, recipient_keys=None).rests_on_keeper
    require_refuted(parties.judge(staged, recipient_keys=real), "another key")


def test_a_request_cannot_be_swapped_for_another_or_altered(parties):
    real = load_request(parties.requests["south"].file)
    keys, staged = parties.public_keys, parties.deliver("south")
    own = load_request(parties.requests["south"].file)
    renamed = type(own).model_validate(own.plain() | {"terms": real.terms.plain()})
    norths = load_request(parties.ask("north").file)
    readings = dict(enumerate(parties.bits_of("south")))
    parties.claim(staged)
    for request, cause in [
        (real, "not the one in the request"),
        (renamed, "signature does not match"),
        (norths, "in another's name"),
    ]:
        parties.forge(request=request, readings=readings_text(readings, request))
        require_refuted(parties.judge(staged, recipient_keys=keys), cause)


def test_an_ordinary_copy_in_the_recipients_name_rests_on_the_keeper(parties):
    staged = fedseal.issue(parties.model, "south", parties.keys, parties.root / "out").copies
    assert not parties.claim(staged["south"]).readings
    assert parties.judge(staged["south"]).rests_on_keeper


def test_two_parcels_for_one_request_tell_the_keeper_nothing(tmp_path):
    parties = Parties(tmp_path, weights())
    parties.deliver("north")
    shutil.copytree(parties.keys, tmp_path / "backup")
    asked = parties.ask("south")
    fedseal.unpack(parties.pack(asked), asked.secret, tmp_path / "first")
    again = fedseal.issue_parcels(parties.model, asked.file, tmp_path / "backup", tmp_path)
    with pytest.raises(fedseal.FedsealError, match="Another parcel"):
        fedseal.unpack(again.copies["south"], asked.secret, tmp_path / "second")
    parties.keys = tmp_path / "backup"
    filing = parties.claim(staged := parties.copy_with("south", guessed()))
    assert parties.judge(staged).rests_on_keeper
    answer = parties.disclose("south", filing).file
    require_refuted(parties.judge(staged, disclosures=answer), "clears it")


def test_the_bits_that_a_spoiled_parcel_gave_away_do_not_convict(parties, monkeypatch):
    """The keeper spoils ten versions and is lucky, once in 1,024 tries: the parcel opens."""
    asked = parties.ask("south", key=parties.requests["south"].secret)
    learnt = parties.bits_of("south")[:10]
    spoiled = {block: 1 - bit for block, bit in enumerate(learnt)}
    parcel = parties.pack_spoiled(asked, spoiled, monkeypatch)
    fedseal.unpack(parcel, asked.secret, parties.root / "second")
    filing = parties.claim(staged := parties.copy_with("south", [*learnt, *guessed()[10:]]))
    assert not filing.recovered and parties.judge(staged).rests_on_keeper
    answer = parties.disclose("south", filing).file
    require_refuted(parties.judge(staged, disclosures=answer), "clears it")


@pytest.mark.parametrize(("learnt", "convicts"), [(40, False), (80, False), (81, True)])
def test_only_more_bits_than_a_search_could_find_convict(parties, learnt, convicts):
    """If the versions differ in 40 blocks only, the hash of a copy gives those bits away."""
    asked = parties.requests["south"]
    bits = [*parties.bits_of("south")[:learnt], *guessed()[learnt:]]
    parties.claim(staged := parties.copy_with("south", bits))
    known = readings_text(dict(enumerate(bits[:learnt])), load_request(asked.file))
    parties.forge(readings=known)
    answer = fedseal.disclose(asked.secret, known, parties.root / "south.disclosure")
    finding = parties.judge(staged, disclosures=answer.file)
    assert finding.conclusive == convicts and finding.rests_on_keeper != convicts
    assert ("convicts it" if convicts else "too few to convict") in finding.summary()[2]


def test_disclosures_cannot_be_used_to_ask_for_the_bits_one_by_one(parties):
    asked, out = parties.requests["south"], parties.root / "south.disclosure"
    request = load_request(asked.file)
    with pytest.raises(fedseal.FedsealError, match="24 bits or more"):
        fedseal.disclose(asked.secret, readings_text({0: 1}, request), out)
    questions = [readings_text(dict(enumerate(guessed())), request) for _ in range(5)]
    for readings in [*questions[:MAX_DISCLOSURES], questions[0]]:
        fedseal.disclose(asked.secret, readings, out)
    with pytest.raises(fedseal.FedsealError, match="has answered 4 other claims"):
        fedseal.disclose(asked.secret, questions[-1], out)

    # An earlier answer could have told the keeper 8 bits, so 84 right ones no longer convict.
    parties.deliver("north")
    asked, request = parties.requests["north"], load_request(parties.requests["north"].file)
    bits = [*parties.bits_of("north")[:84], *guessed()[84:]]
    fedseal.disclose(asked.secret, readings_text(dict(enumerate(guessed())), request), out)
    parties.claim(staged := parties.copy_with("north", bits))
    known = readings_text(dict(enumerate(bits[:84])), request)
    parties.forge(readings=known)
    assert fedseal.disclose(asked.secret, known, out).matches == 84
    assert parties.judge(staged, disclosures=out).rests_on_keeper


def test_a_number_from_a_real_leak_cannot_be_moved_to_another_model(tmp_path):
    parties = Parties(tmp_path, weights())
    parties.deliver("north")
    shutil.copytree(parties.keys, tmp_path / "backup")
    parties.deliver("south")
    (tmp_path / "other").mkdir()
    other = Parties(tmp_path / "other", weights(1))
    other.keys, other.requests = tmp_path / "backup", parties.requests
    fedseal.issue_parcels(other.model, parties.requests["south"].file, other.keys, other.root)
    filing = other.claim(staged := other.copy_with("south", parties.bits_of("south")))
    assert "only the keeper says which model" in other.judge(staged).summary()[2]
    answer = other.disclose("south", filing).file
    require_refuted(other.judge(staged, disclosures=answer), "signed a note that it sent another")
    other.forge(models=(model_tag("0" * 64),))
    require_refuted(other.judge(staged), "not in the parcel")


@pytest.mark.parametrize("names_keeper", [True, False])
def test_a_number_from_a_real_leak_under_a_new_keepers_key(tmp_path, monkeypatch, names_keeper):
    parties = Parties(tmp_path, weights())
    keeper = fedseal.offer(parties.model, parties.keys).keeper
    asked = parties.ask("south", keeper=keeper if names_keeper else None)
    fedseal.unpack(parties.pack(asked), asked.secret, tmp_path / "copy")
    (tmp_path / "other").mkdir()
    other = Parties(tmp_path / "other", weights(1))
    other.requests = parties.requests
    with monkeypatch.context() as patch:
        patch.setattr(packing, "_requests_in", lambda *_: {"south": load_request(asked.file)})
        patch.setattr(packing._Packer, "require_as_asked", lambda *_: None)
        fedseal.issue_parcels(other.model, asked.file, other.keys, other.root)
    filing = other.claim(staged := other.copy_with("south", parties.bits_of("south")))
    if names_keeper:
        assert not filing and "names another keeper" in str(filing)
    else:
        finding = other.judge(staged, disclosures=other.disclose("south", filing).file)
        assert "a keeper with another key" in finding.summary()[2] and keeper in str(finding)
        assert finding.rests_on_keeper and not finding.to_dict()["claims"][0]["proved"]


@pytest.mark.parametrize("names_keeper", [True, False])
def test_a_made_up_note_helps_only_where_the_request_names_no_keeper(tmp_path, names_keeper):
    parties = Parties(tmp_path, weights())
    keeper = fedseal.offer(parties.model, parties.keys).keeper
    asked = parties.ask("south", keeper=keeper if names_keeper else None)
    copy = fedseal.unpack(parties.pack(asked), asked.secret, tmp_path / "copy").copy
    filing = parties.claim(copy)
    honest = parties.judge(copy, disclosures=parties.disclose("south", filing).file)
    assert not honest.rests_on_keeper and "only the keeper says" not in str(honest)

    own, made_up = load_secret(asked.secret), bytes(range(32))
    note = own.note.model_copy(update={"keeper": public_key(made_up)}).signed(made_up)
    own.model_copy(update={"note": note}).save(asked.secret)
    finding = parties.judge(copy, disclosures=parties.disclose("south", filing).file)
    assert finding.verified and finding.rests_on_keeper != names_keeper


def test_a_known_number_proves_nothing_about_a_suspect_that_does_not_show_it(parties):
    parties.claim(parties.copy)
    assert not parties.judge(load_file(parties.copy)).rests_on_keeper
    assert parties.judge(parties.copy_with("south", guessed())).rests_on_keeper
