"""Requests and parcels come from an opponent. A bad one is refused, and leaves nothing."""

import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parcel_support import Parties, commit_to, edited
from release_support import weights

import fedseal
from fedseal.parcels import packing
from fedseal.parcels.documents import MAX_DOCUMENT_BYTES, load_request
from fedseal.parcels.parcel import PackedFile, ParcelWriter
from fedseal.parcels.protocol import BLOCKS, IDENTITY, Choice
from fedseal.parcels.secret_file import Secret, load_secret
from fedseal.records import canonical


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path, weights())


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    parties = Parties(tmp_path_factory.mktemp("sent"), weights())
    asked = parties.ask("south")
    return SimpleNamespace(parties=parties, asked=asked, parcel=parties.pack(asked))


def refusal(parcel, secret, folder):
    with pytest.raises(fedseal.FedsealError) as caught:
        fedseal.unpack(parcel, secret, folder)
    assert not folder.exists()
    return str(caught.value)


def test_an_altered_or_malformed_request_is_refused_before_anything_is_stored(parties):
    asked, other = parties.ask("south"), parties.ask("north")
    content, others = (json.loads(own.file.read_text()) for own in (asked, other))

    def require_refused(file, cause):
        with pytest.raises(fedseal.FedsealError, match=cause):
            fedseal.issue_parcels(parties.model, file, parties.keys, parties.root / "sent")
        assert not parties.keys.exists() and not (parties.root / "sent").exists()

    for changes, cause in [
        ({"terms": content["terms"] | {"recipient": "north"}}, "signature does not match"),
        ({"terms": content["terms"] | {"public_key": "AQ" + "A" * 41 + "="}}, "public_key field"),
        ({"terms": content["terms"] | {"recipient": "\x1b[2J"}}, "recipient field"),
        ({"points": others["points"]}, "signature does not match"),
        ({"points": content["points"][1:]}, "points field"),
        ({"signature": ""}, "signature does not match"),
        ({"version": 2}, "Upgrade fedseal"),
        ({"padding": "x" * MAX_DOCUMENT_BYTES}, "limit"),
    ]:
        require_refused(edited(asked.file, **changes), cause)
    require_refused(asked.secret, "is not a fedseal request")
    require_refused(parties.model, "is not a request")
    require_refused(parties.root, "it is a folder")
    require_refused([asked.file, asked.file], "two requests")


def test_a_well_signed_request_that_cheats_gets_no_parcel(parties):
    asked, other = parties.ask("south"), load_request(parties.ask("north").file)
    own = load_secret(asked.secret)
    for changes in [
        {"scalar_sum": bytes(32)},
        {"points": IDENTITY + own.request.points[32:]},
        {"points": other.points, "scalar_sum": other.scalar_sum, "proof": other.proof},
        {"terms": own.request.terms.model_copy(update={"recipient": "../south"})},
    ]:
        signed = own.request.model_copy(update=changes).signed(own.signing_secret)
        asked.file.write_text(canonical(signed.plain()))
        with pytest.raises(fedseal.FedsealError, match="do not commit to a number"):
            parties.pack(asked)


def test_a_recipient_who_spoils_a_point_gets_no_part_of_a_copy(parties, monkeypatch):
    asked = parties.ask("south")
    bits = parties.bits_of("south")
    scalars = commit_to(asked, [2**100 + 7, *bits[1:]]).scalars
    parcel = parties.pack(asked)
    for bit in (0, 1):
        monkeypatch.setattr(Secret, "choice", Choice([bit, *bits[1:]], scalars))
        assert "does not open" in refusal(parcel, asked.secret, parties.root / "copy")


def test_a_request_is_answered_once_and_only_with_the_expected_key(sent, tmp_path):
    model, keys = sent.parties.model, sent.parties.keys
    with pytest.raises(fedseal.FedsealError, match="has been answered"):
        fedseal.issue_parcels(model, sent.asked.file, keys, tmp_path / "sent")
    impostor, expected = fedseal.request("south", tmp_path), {"south": sent.asked.public_key}
    with pytest.raises(fedseal.FedsealError, match="not one that you gave"):
        fedseal.issue_parcels(
            model, impostor.file, keys, tmp_path / "sent", recipient_keys=expected
        )
    assert "another request" in refusal(sent.parcel, impostor.secret, tmp_path / "copy")
    assert len(fedseal.copies(keys)) == 1


@settings(max_examples=40)
@given(data=st.data())
def test_any_damage_to_a_parcel_is_refused_and_the_request_stays_usable(sent, data):
    content, damaged = sent.parcel.read_bytes(), sent.parcel.with_name("damaged.parcel")
    at = data.draw(
        st.integers(0, len(content) - 1) | st.integers(len(content) - 500, len(content) - 1)
    )
    flipped = bytes([content[at] ^ 1 << data.draw(st.integers(0, 7))])
    rest = data.draw(st.sampled_from([b"", flipped + content[at + 1 :], b"x" + content[at:]]))
    damaged.write_bytes(content[:at] + rest)
    refusal(damaged, sent.asked.secret, damaged.with_name("copy"))
    assert load_secret(sent.asked.secret).note is None


def test_a_huge_parcel_is_refused_without_being_read(sent, tmp_path):
    content = sent.parcel.read_bytes()
    with (tmp_path / "huge.parcel").open("wb") as file:
        file.write(content[:100])
        file.seek(1 << 40)
        file.write(content[100:])
    assert "match its size" in refusal(file.name, sent.asked.secret, tmp_path / "copy")


def test_a_spoiled_version_fails_whole_and_alike_and_ends_the_request(parties, monkeypatch):
    messages = set()
    for block in (0, BLOCKS - 1):
        asked = parties.ask("south")
        bit = parties.bits_of("south")[block]
        if parties.keys.exists():
            shutil.copytree(parties.keys, parties.root / "backup")
        parcel = parties.pack_spoiled(asked, {block: bit}, monkeypatch)
        messages.add(refusal(parcel, asked.secret, parties.root / "copy").replace(str(parcel), ""))
    assert len(messages) == 1 and "does not open" in messages.pop()
    again = fedseal.issue_parcels(parties.model, asked.file, parties.root / "backup", parties.root)
    assert "Another parcel" in refusal(again.copies["south"], asked.secret, parties.root / "copy")


def test_a_keeper_cannot_send_another_model_than_was_asked_for(parties, monkeypatch):
    asked = parties.ask("south", model_tags="ab" * 32)
    monkeypatch.setattr(packing._Packer, "require_as_asked", lambda *_: None)
    assert "another model" in refusal(parties.pack(asked), asked.secret, parties.root / "copy")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"path": "../outside.txt"}, "files field"),
        ({"path": ".bashrc"}, "files field"),
        ({"size": 1 << 50}, "match its size"),
    ],
)
def test_a_keeper_cannot_write_outside_the_copy_or_fill_the_disk(
    parties, monkeypatch, changes, cause
):
    add_file = ParcelWriter.add_file

    def lying(self, path, source):
        add_file(self, path, source)
        self._files[-1] = PackedFile.model_construct(**self._files[-1].plain() | changes)

    monkeypatch.setattr(ParcelWriter, "add_file", lying)
    asked = parties.ask("south")
    assert cause in refusal(parties.pack(asked), asked.secret, parties.root / "copy")
    assert not list(parties.root.rglob("outside.txt"))
