"""A request, a parcel and a copy, between honest parties."""

import json
import shutil
from contextlib import chdir

import pytest
import torch
from gguf_support import llama
from parcel_support import Parties
from release_support import files_in, fill, flat, nudged, weights
from safetensors.torch import load_file
from support import cli

import fedseal
from fedseal.parcels.parcel import PIECE_VALUES
from fedseal.parcels.protocol import BLOCKS


def test_three_commands_and_two_files_give_a_copy_that_is_traced(tmp_path):
    state = weights()
    with chdir(tmp_path):
        torch.save(state, "model 12:30.pt")
        asked = json.loads(cli("request", "--as", "Süd Klinik", "--out", "own", "--json").stdout)
        given = ["--request", "own/Süd Klinik.request", "--keys", "keys", "--out", "sent"]
        assert asked["public_key"] in cli("issue", "model 12:30.pt", *given).output
        secret = tmp_path / "own/Süd Klinik.secret"
        unpacked = cli("unpack", "sent/Süd Klinik.parcel", "--secret", secret, "--out", "copy")
        assert unpacked.exit_code == 0
        assert asked["sha256"] in cli("copies", "--keys", "keys").output
    assert files_in(tmp_path / "sent") == {"Süd Klinik.parcel"}
    assert files_in(tmp_path / "copy") == {"model 12:30.pt"}
    assert secret.stat().st_mode & 0o077 == 0
    found = fedseal.trace(tmp_path / "copy/model 12:30.pt", tmp_path / "keys")
    assert found.recipients == ("Süd Klinik",) and found.conclusive
    assert found.leaks[0].share == pytest.approx(1, abs=0.1)


def test_a_copy_is_as_far_from_the_model_as_an_ordinary_one_and_the_keeper_lacks_it(tmp_path):
    parties = Parties(tmp_path, state := weights())
    copy = flat(dict(sorted(load_file(parties.deliver("south")).items())))
    release = fedseal.issue(parties.model, "south", parties.keys, tmp_path / "out")
    ordinary = flat(dict(sorted(load_file(release.copies["south"]).items())))
    unmarked = flat(dict(sorted(state.items())))
    assert 0.95 < (copy - unmarked).norm() / (ordinary - unmarked).norm() < 1.05
    assert abs(torch.cosine_similarity(copy - unmarked, ordinary - unmarked, 0)) < 0.05
    guessed = flat(dict(sorted(parties.copy_with("south", [0] * BLOCKS).items())))
    assert 0.35 < (guessed == copy).float().mean() < 0.65
    sample = copy[unmarked != copy][:4].numpy().tobytes()
    for file in (file for file in parties.keys.rglob("*") if file.is_file()):
        assert sample not in file.read_bytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_each_block_is_the_chosen_version_across_pieces(tmp_path, dtype):
    state = {"a.weight": torch.randn(PIECE_VALUES // 300 + 9, 301), "a.bias": torch.randn(7)}
    parties = Parties(tmp_path, {name: tensor.to(dtype) for name, tensor in state.items()})
    copy = load_file(parties.deliver("south"))
    expected = parties.copy_with("south", parties.bits_of("south"))
    torch.testing.assert_close(copy, expected, rtol=0, atol=0)


def test_tensors_of_about_one_value_for_each_block_arrive_whole(tmp_path):
    shapes = [(16, 1, 3, 3), (2, 2), (13, 19), (8, 31), (3, 83), (16, 31), (80, 80)]
    state = {f"{place}.weight": torch.randn(shape) for place, shape in enumerate(shapes)}
    parties = Parties(tmp_path, state)
    copy = load_file(parties.deliver("south"))
    assert not copy["0.weight"].equal(state["0.weight"])
    expected = parties.copy_with("south", parties.bits_of("south"))
    torch.testing.assert_close(copy, expected, rtol=0, atol=0)


def test_what_lies_between_large_marked_tensors_arrives_unchanged(tmp_path):
    """The marked ones are holes of over a megabyte in the keeper's outline of the copy."""
    state = {f"{layer}.weight": torch.randn(600, 1000) for layer in "ac"}
    state |= {"b.bias": torch.randn(600), "b.steps": torch.arange(9)}
    copy = load_file(Parties(tmp_path, state).deliver("south"))
    assert all(copy[name].equal(state[name]) for name in ("b.bias", "b.steps"))
    torch.testing.assert_close(copy, state, rtol=0, atol=1)


def test_a_folder_arrives_with_the_files_of_an_ordinary_copy(tmp_path):
    state, tied = weights(), weights(1)
    shards = {name: f"model-0000{int(name[0]) // 2 + 1}-of-00002.safetensors" for name in state}
    files = {file: {n: state[n] for n in state if shards[n] == file} for file in shards.values()}
    files["model.safetensors.index.json"] = {"weight_map": shards}
    checkpoint = {"model": tied | {"head.weight": tied["2.weight"]}, "epoch": 3}
    files |= {"config.json": {"size": 1}, "notes.txt": "private", "other.pt": checkpoint}
    parties = Parties(tmp_path, fill(tmp_path / "model", files))
    copy = parties.deliver("south")
    ordinary = fedseal.issue(parties.model, "north", parties.keys, tmp_path / "out").copies["north"]
    assert files_in(copy) == files_in(ordinary) and "notes.txt" not in files_in(copy)
    assert (copy / "config.json").read_text() == (ordinary / "config.json").read_text()
    assert fedseal.trace(copy / "model.safetensors.index.json", parties.keys).recipients == (
        "south",
    )


def test_a_checkpoint_keeps_its_ties_and_loses_its_optimiser(tmp_path):
    state = weights()
    moments = {"state": {0: {"exp_avg": torch.ones(96, 128)}}, "param_groups": []}
    saved = {"model": state | {"head.weight": state["2.weight"]}, "epoch": 3, "optimizer": moments}
    parties = Parties(tmp_path, fill(tmp_path, {"last.pt": saved}) / "last.pt")
    copy = torch.load(parties.deliver("south"))
    assert copy.keys() == {"model", "epoch"} and copy["epoch"] == 3
    own = copy["model"]
    assert own["head.weight"].data_ptr() == own["2.weight"].data_ptr()
    assert not own["2.weight"].equal(state["2.weight"])


def test_a_mean_of_all_copies_is_traced_unless_it_was_trained_like_a_federations(tmp_path):
    """A Llama has no biases that would show whether it was trained."""
    parties = Parties(tmp_path, llama(layers=1))
    copies = [load_file(parties.deliver(name)) for name in ("north", "south", "west")]
    mean = {name: sum(copy[name] for copy in copies) / 3 for name in copies[0]}
    halved = {name: tensor.bfloat16() for name, tensor in mean.items()}
    assert set(fedseal.trace(halved, parties.keys).recipients) == {"north", "south", "west"}
    trained = fedseal.trace(nudged(mean, 0.01), parties.keys)
    assert not trained and trained.undecided == 3


def test_an_offer_ties_a_request_to_the_keeper_the_release_and_the_model(tmp_path):
    parties = Parties(tmp_path, weights())
    offer = fedseal.offer(parties.model, parties.keys, label="v1")
    assert (
        cli("offer", parties.model, "--keys", parties.keys, "--label", "v1").stdout == f"{offer}\n"
    )
    asked = parties.ask("south", keeper=offer.keeper, release="v1", model_tags=offer.model_tags)
    other = fill(tmp_path, {"other.safetensors": weights(1)}) / "other.safetensors"
    for model, keys, label, cause in [
        (parties.model, tmp_path / "other keys", "v1", "another keeper"),
        (parties.model, parties.keys, "v2", "another release"),
        (other, parties.keys, "v1", "another model"),
    ]:
        with pytest.raises(fedseal.FedsealError, match=cause):
            fedseal.issue_parcels(model, asked.file, keys, tmp_path / "sent", label=label)
    assert not fedseal.copies(parties.keys).deliveries
    found = fedseal.unpack(parties.pack(asked, label="v1"), asked.secret, tmp_path / "copy")
    assert (found.keeper, found.release) == (offer.keeper, "v1")
    (delivery,) = fedseal.copies(parties.keys)
    assert (delivery.request, delivery.label) == (asked.sha256, "v1")


def test_a_request_that_went_through_a_mail_client_is_the_same_request(tmp_path):
    parties = Parties(tmp_path, weights())
    asked = parties.ask("south")
    asked.file.write_bytes(b"\xef\xbb\xbf" + asked.file.read_bytes().replace(b"\n", b"\r\n"))
    assert fedseal.unpack(parties.pack(asked), asked.secret, tmp_path / "copy").copy.is_file()


def test_nothing_of_the_users_is_replaced(tmp_path):
    parties = Parties(tmp_path, weights())
    asked = parties.ask("south")
    with pytest.raises(fedseal.FedsealError, match="secret exists"):
        fedseal.request("south", asked.file.parent)
    parcel, second = parties.pack(asked), parties.ask("south", key=asked.secret)
    assert second.public_key == asked.public_key
    with pytest.raises(fedseal.FedsealError, match="parcel exists"):
        fedseal.issue_parcels(parties.model, second.file, parties.keys, parcel.parent)
    with pytest.raises(fedseal.FedsealError, match="would be replaced"):
        fedseal.unpack(parcel, asked.secret, tmp_path)
    first = fedseal.unpack(parcel, asked.secret, tmp_path / "first").copy
    assert fedseal.unpack(parcel, asked.secret, tmp_path / "again").copy.read_bytes() == (
        first.read_bytes()
    )


def test_what_no_parcel_can_hold_is_refused_and_leaves_the_request_unanswered(tmp_path):
    parties = Parties(tmp_path, weights())
    asked = parties.ask("south")
    small = fill(tmp_path, {"small.safetensors": weights(width=8)}) / "small.safetensors"
    hidden = shutil.copy(parties.model, tmp_path / "c:model.safetensors")
    for model, cause in [(small, "Issue an ordinary copy"), (hidden, "Rename c:model")]:
        with pytest.raises(fedseal.FedsealError, match=cause):
            fedseal.issue_parcels(model, asked.file, parties.keys, tmp_path / "sent")
    assert parties.pack(asked).is_file()
