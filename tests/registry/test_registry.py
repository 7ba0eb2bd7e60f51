"""The registry as members join, leave and lose their keys."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import fedseal
from fedseal import CannotCheck, FedsealError
from fedseal.registry.commitments import Commitment
from fedseal.registry.entries import Stamp, StartingModel
from fedseal.registry.keys import Key, Secrets, bare_server_key, load_key
from fedseal.registry.registry import Registry, load_registry
from fedseal.watermarks.placement import private_mark

V1 = Path(__file__).parent.parent / "stored/v1/robwe"
SERVER = bare_server_key("robwe", Secrets(None))


def member(client, server=SERVER):
    """A new key, and real weights that carry its mark."""
    weights = load_file(V1 / "models/global.safetensors")
    name = max(weights, key=lambda name: weights[name].numel())
    secret = Secrets(None).of(client)
    mark = private_mark(secret, {name: tuple(weights[name].shape)}, 100, 0.5)
    mark.project(weights)
    fields = {"client": client, "secret": secret, "federation": server.federation, "mark": mark}
    return Key(scheme="a third party's_Scheme 2", **fields), weights


def founded(*keys, **more):
    return Registry.gather(SERVER, map(Commitment.to, keys), **more)


def test_a_late_joiner_verifies_and_earlier_digests_stay_good(tmp_path):
    (first, first_model), (late, late_model) = member(0), member(7)
    before = founded(first, institutions={0: " Hôpital Nord ", None: "The consortium"})
    before.save(file := tmp_path / "registry.json")
    after = before.join(SERVER, Commitment.to(late), "東京病院", round=3).save(file)
    assert load_registry(file).digests == (before.digest, after.digest)
    for digest in after.digests:
        verdict = fedseal.verify(first_model, first, registry=file, digest=digest)
        assert verdict.conclusive and verdict.registry_digest == digest
        assert verdict.institution == "Hôpital Nord"
    verdict = fedseal.verify(late_model, late, registry=file, digest=after.digest)
    assert verdict.conclusive and "東京病院" in verdict.headline
    assert not fedseal.verify(first_model, late, registry=file, digest=after.digest)


def test_the_servers_verdict_lists_the_slices_of_late_joiners():
    server, weights = load_key(V1 / "keys/server.key"), load_file(V1 / "models/global.safetensors")
    registry = load_registry(V1 / "registry.json")
    for client in (2, 3):
        registry = registry.join(server, Commitment.to(member(client, server)[0]))
    server.common.slice(3).project(weights)
    verdict = fedseal.verify(weights, server, registry=registry)
    assert verdict.contributors == (0, 1, 3)
    assert verdict.p_value == fedseal.verify(weights, server).p_value


def test_an_earlier_digest_does_not_date_a_key_that_was_appended_later():
    late, model = member(7)
    registry = founded().join(SERVER, Commitment.to(late))
    verdict = fedseal.verify(model, late, registry=registry, digest=registry.digests[0])
    assert not verdict and not verdict.conclusive and "added in entry 1" in str(verdict)


def test_a_registry_alone_does_not_prove_a_keys_age():
    own, model = member(0)
    verdict = fedseal.verify(model, own, registry=(registry := founded(own)))
    assert verdict and "age is unproven" in str(verdict) and registry.digest not in str(verdict)


def test_keys_stay_good_after_they_are_replaced_and_after_leaving():
    (old, old_model), (new, new_model) = member(0), member(0)
    registry = founded(old)
    with pytest.raises(FedsealError, match="lost key must be replaced"):
        registry.join(SERVER, Commitment.to(new))
    registry = registry.replace(SERVER, Commitment.to(new))
    assert [registry.members.is_current(Commitment.to(k)) for k in (old, new)] == [False, True]
    registry = registry.leave(SERVER, 0)
    assert registry.members.has_left(0) and registry.members.clients == []
    replaced = fedseal.verify(old_model, old, registry=registry)
    assert replaced and "another key" in str(replaced)
    assert "has since left" in str(fedseal.verify(new_model, new, registry=registry))


def test_changes_that_make_no_sense_are_refused():
    (own, _), (other, _) = member(0), member(1)
    stranger = bare_server_key("robwe", Secrets(None))
    registry = founded(own, institutions={0: "North"})
    gone = registry.leave(SERVER, 0)
    for message, change in {
        "no client 5": lambda: registry.leave(SERVER, 5),
        "no client 1": lambda: registry.replace(SERVER, Commitment.to(other)),
        "has left": lambda: gone.replace(SERVER, Commitment.to(member(0)[0])),
        "another name": lambda: gone.join(SERVER, Commitment.to(own), "South"),
        "Only the key": lambda: registry.leave(stranger, 0),
        "another federation": lambda: registry.join(SERVER, Commitment.to(member(2, stranger)[0])),
        "one line": lambda: registry.join(SERVER, Commitment.to(other), "A\nVERIFIED"),
        "repeated": lambda: founded(own, own),
        "who has no key": lambda: founded(own, institutions={3: "West"}),
    }.items():
        with pytest.raises(FedsealError, match=message):
            change()


@pytest.mark.parametrize(
    "change",
    [
        lambda r: r["entries"].pop(0),
        lambda r: r["entries"].reverse(),
        lambda r: r["entries"][0].update(institution="Another"),
        lambda r: r["entries"][1].update(client=1),
        lambda r: r["institutions"][0].update(name="Another"),
        lambda r: r["starting_model"].update(sha256="0" * 64),
    ],
)
def test_an_altered_entry_or_name_is_refused(tmp_path, change):
    (own, model), (late, _) = member(0), member(1)
    registry = founded(own, institutions={0: "North"}, starting_model=StartingModel.of(model))
    content = registry.join(SERVER, Commitment.to(late), "South").leave(SERVER, 0).plain()
    change(content)
    (tmp_path / "registry.json").write_text(json.dumps(content))
    with pytest.raises(CannotCheck, match="altered"):
        fedseal.verify(model, own, registry=tmp_path / "registry.json")


def test_a_version_1_registry_keeps_its_digest_when_it_grows(tmp_path):
    file = Path(shutil.copy(V1 / "registry.json", tmp_path))
    published = json.loads((V1 / "summary.json").read_text())["registry_digest"]
    server, stored = load_key(V1 / "keys/server.key"), load_registry(file).save(file)
    assert stored.digest == published and file.read_bytes() == (V1 / "registry.json").read_bytes()
    late, model = member(2, server)
    stored.join(server, Commitment.to(late)).save(file)
    assert fedseal.verify(model, late, registry=file)
    assert fedseal.verify(V1 / "models/global.safetensors", server, registry=file, digest=published)


def test_saving_never_loses_an_entry_or_a_stamp(tmp_path):
    start = founded(member(0)[0]).save(file := tmp_path / "registry.json")
    start.add_stamp(stamp := Stamp(entries=0, response=b"signed")).save(file)
    grown = start.leave(SERVER, 0).save(file)
    assert grown.stamps == (stamp,) and start.save(file) == grown == load_registry(file)
    for other in (start.add_fingerprints(SERVER, bytes(32)), founded(member(0)[0])):
        with pytest.raises(FedsealError, match="other keys"):
            other.save(file)


def test_a_registrys_lines_are_too_short_for_mail_to_wrap(tmp_path):
    own, model = member(0)
    named = {"institutions": {0: "North Clinic"}, "starting_model": StartingModel.of(model)}
    registry = founded(own, **named).save(file := tmp_path / "registry.json")
    assert max(map(len, file.read_text().splitlines())) <= 72 and load_registry(file) == registry


def test_the_starting_model_is_known_by_its_values():
    weights = load_file(V1 / "models/global.safetensors")
    same = {name: weights[name].double() for name in reversed(weights)}
    assert StartingModel.of(same) == StartingModel.of(weights)
    assert StartingModel.of({n: t + 1e-3 for n, t in weights.items()}) != StartingModel.of(weights)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["join", "leave", "replace"]), st.integers(0, 2))))
def test_any_history_keeps_every_digest_and_every_key(history):
    registry, present, keys = founded(), set(), []
    for change, client in history:
        if (change == "join") == (client in present):
            continue
        earlier = registry.digests
        if change == "leave":
            registry, present = registry.leave(SERVER, client), present - {client}
        else:
            keys.append(SERVER.model_copy(update={"client": client, "secret": Secrets(None).of(0)}))
            registry = getattr(registry, change)(SERVER, Commitment.to(keys[-1]))
            assert getattr(registry, change)(SERVER, Commitment.to(keys[-1])) == registry
            present |= {client}
        assert registry.digests[:-1] == earlier
    read = Registry.from_bytes(registry.to_bytes())
    assert read.is_intact() and read.members.clients == sorted(present)
    assert all(read.commitment_to(key) for key in keys)
