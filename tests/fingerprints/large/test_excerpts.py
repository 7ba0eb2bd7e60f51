"""A claim holds a part of a large model, which the claimant can neither choose nor change."""

import json

import pytest
import torch
from large_support import llama_shapes
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT

import fedseal
from fedseal.disputes import attaching
from fedseal.disputes.claims import load_claim
from fedseal.disputes.samples import sampling_of
from fedseal.errors import CannotCheck, FedsealError
from fedseal.fingerprints import digests
from fedseal.fingerprints.marking import Marking
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights

STORED = ROOT / "tests/stored/v4/excerpt"


@pytest.fixture
def claimed(vendor, tmp_path):
    assert fedseal.claim(vendor.copies["north"], tmp_path / "leak.claim", keys=vendor.keys)
    return tmp_path / "leak.claim"


def rewritten(claim, change):
    with safe_open(claim, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(claim).items()}
    change(tensors, next(name for name in sorted(tensors) if "/values/" in name))
    save_file(tensors, claim.with_suffix(".altered"), metadata)
    return claim.with_suffix(".altered")


def test_a_claim_holds_a_small_part_and_is_conclusive(vendor, claimed):
    (model,) = vendor.keys.glob("models/*.safetensors")
    assert claimed.stat().st_size < model.stat().st_size / 4
    in_half = {name: tensor.half() for name, tensor in vendor.copies["north"].items()}
    (ruling,) = fedseal.judge(claimed, in_half, base=vendor.base).rulings
    assert ruling.outcome.conclusive and ruling.outcome.recipients == ("north",)
    assert "could not choose" in " ".join(ruling.outcome.notes)
    assert "could not be read" not in " ".join(ruling.outcome.details)
    for innocent in (vendor.weights, vendor.copies["south"]):
        assert not fedseal.judge(claimed, innocent).verified


def test_a_claim_that_no_arbiter_could_open_is_not_written(vendor, tmp_path, monkeypatch):
    monkeypatch.setattr("fedseal.disputes.claims.MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(FedsealError, match="past a claim's limit"):
        fedseal.claim(vendor.copies["north"], tmp_path / "leak.claim", keys=vendor.keys)
    assert not (tmp_path / "leak.claim").exists()


def alter_a_value(tensors, name):
    tensors[name][5] += 0.001


def shift_the_places(tensors, name):
    tensors[name.replace("/values/", "/places/")] -= 1


def alter_a_value_and_its_hash(tensors, name):
    alter_a_value(tensors, name)
    own = digests._hashes_of(tensors[name][: digests.HASHED_VALUES])
    tensors[name.replace("/values/", "/hashes/")][:32] = torch.tensor(list(own))


def shrink_a_tensor_in_the_index(tensors, name):
    key = f"{name[:64]}/index"
    index = json.loads(bytes(tensors[key].tolist()))
    index["model.norm.weight"][1] = [255]
    tensors[key] = torch.tensor(list(json.dumps(index).encode()), dtype=torch.uint8)


def test_no_piece_can_be_changed(vendor, claimed):
    changes = alter_a_value, shift_the_places, alter_a_value_and_its_hash
    for change in (*changes, shrink_a_tensor_in_the_index):
        with pytest.raises(CannotCheck, match="does not match its hash"):
            fedseal.judge(rewritten(claimed, change), vendor.copies["north"])


def test_no_piece_can_be_left_out(vendor, claimed):
    def leave_out(tensors, name):
        for kind in ("values", "places", "hashes"):
            del tensors[name.replace("/values/", f"/{kind}/")]

    with pytest.raises(CannotCheck, match="lacks a piece"):
        fedseal.judge(rewritten(claimed, leave_out), vendor.copies["north"])


def test_pieces_of_the_claimants_own_choice_are_refused(vendor, claimed, monkeypatch):
    claim, _ = load_claim(claimed)
    keeper = attaching.KeeperFolder(vendor.keys)
    (model,) = keeper.models.values()
    weights, hashes = attaching.open_checked(model.path, model.marking.sha256)
    chosen = sampling_of(claim.grounds.sample, bytes(32), model.marking, weights)
    excerpt = attaching.excerpt_of(weights, hashes, chosen.everything_read(weights.shapes))
    claim.save(claimed, {model.marking.sha256: excerpt})
    with pytest.raises(CannotCheck, match="lacks a piece"):
        fedseal.judge(claimed, vendor.copies["north"])


def test_colluders_and_parts_and_disguises_get_the_sample_that_they_need(vendor, tmp_path):
    east, north = vendor.copies["east"], vendor.copies["north"]
    order, writes = torch.randperm(256), ("o_proj.weight", "down_proj.weight", "norm.weight")
    suspects = [
        ({name: (east[name] + north[name]) / 2 for name in east}, ("east", "north")),
        ({name: tensor for name, tensor in east.items() if "layers.3.self" in name}, ("east",)),
        ({n: t[order] if n.endswith(writes) else t[:, order] for n, t in east.items()}, ("east",)),
    ]
    for suspect, leakers in suspects:
        filed = fedseal.claim(suspect, tmp_path / "leak.claim", keys=vendor.keys)
        (ruling,) = fedseal.judge(filed.file, suspect).rulings
        assert ruling.outcome.conclusive and ruling.outcome.recipients == leakers


def test_a_model_that_was_hashed_whole_keeps_its_copies_and_is_claimed_whole(tmp_path, monkeypatch):
    weights = {f"{n}.weight": torch.randn(1100, 1000) for n in range(2)}
    with monkeypatch.context() as as_before:
        as_before.setattr(digests, "_LARGEST_HASHED_WHOLE", 1 << 40)
        first = fedseal.Fingerprinter(tmp_path / "keys").issue(weights, "north")
    again = fedseal.Fingerprinter(tmp_path / "keys").issue(weights, "north")
    assert all(torch.equal(first[name], again[name]) for name in weights)
    filed = fedseal.claim(first, tmp_path / "leak.claim", keys=tmp_path / "keys")
    assert filed.reveals[0].startswith("the unmarked model")
    assert fedseal.judge(filed.file, first).verified


def test_a_stored_excerpt_is_judged_as_it_was():
    (ruling,) = fedseal.judge(STORED / "leak.claim", STORED / "north.safetensors").rulings
    assert ruling.claim.grounds.has_excerpts and ruling.outcome.conclusive
    assert ruling.claim.version == 4 and ruling.outcome.recipients == ("north",)


def test_an_excerpt_says_that_it_cannot_test_answers():
    with pytest.raises(CannotCheck, match="a claim that was made by querying it"):
        fedseal.judge(STORED / "leak.claim", lambda inputs: inputs, examples=torch.randn(4, 128))


def test_the_hash_and_the_draw_of_a_large_model_never_change():
    def counting(start, stop):
        return (torch.arange(start, stop) % 251).bfloat16()

    def model(shapes):
        entries = {
            n: LazyTensor.from_ranges(s, counting, torch.bfloat16) for n, s in shapes.items()
        }
        return LazyWeights(entries)

    sha256 = digests.digests_of(model({"a": (700, 4096), "b": (3, 500, 900), "c": (20, 30)})).sha256
    assert sha256.startswith("1d61c7db649e940c")
    shapes = llama_shapes(4096, 14_336, 32, 128_256)
    marking, large = Marking(sha256, dict.fromkeys(shapes, 0.01), {}), model(shapes)
    draws = [sampling_of(n, bytes(32), marking, large).everything_read(shapes) for n in range(6)]
    stops = [sum(block.stop for own in draw.values() for block in own) for draw in draws]
    assert stops == [4275773440, 254230528, 4352413696, 4381773824, 287801344, 4137361408]
