"""Copies that are issued with examples: what they cost, and that they stay the same."""

import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from student_support import NAMES, examples, images, issued, network, teacher
from support import ROOT, cli
from torch import nn

import fedseal
from fedseal import FedsealError, Fingerprinter


def accuracy(weights):
    inputs, labels = (torch.cat(parts) for parts in zip(images("thief"), images("keeper")))
    return 100 * float((network(weights)(inputs).argmax(1) == labels).float().mean())


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


@pytest.mark.parametrize("loss", [0.4, 3])
def test_each_copy_keeps_within_the_loss_and_labels_bear_that_out(tmp_path, loss):
    keeper, copies = issued(tmp_path, loss=loss)
    costs = [keeper.cost_of(name) for name in NAMES]
    assert max(cost.loss for cost in costs) <= loss
    assert fmean(cost.loss for cost in costs) > loss / 2
    lost = accuracy(teacher().state_dict()) - fmean(map(accuracy, copies.values()))
    assert lost == pytest.approx(0.8 * loss, abs=0.3 + 0.3 * loss)
    changed = network(copies["site-0"])(examples()).argmax(1) != teacher()(examples()).argmax(1)
    assert costs[0].changed == pytest.approx(100 * float(changed.float().mean()), abs=1.5)


def test_a_model_that_doubts_too_much_does_not_make_its_copies_look_cheap(tmp_path):
    weights = {n: t / 20 if n.startswith("3.") else t for n, t in teacher().state_dict().items()}
    copies = issued(tmp_path, loss=0.4, model=network(weights))[1]
    assert accuracy(weights) - fmean(map(accuracy, copies.values())) < 1.2


def test_a_copy_is_made_again_from_the_record_and_restored_exactly(tmp_path):
    keeper, copies = issued(tmp_path, [f"site-{number}" for number in range(40)], loss=0.4)
    weights, later = teacher().state_dict(), Fingerprinter(tmp_path)
    reduced = min(copies, key=lambda name: keeper.cost_of(name).inherited)
    assert keeper.cost_of(reduced).inherited < 1
    for name in ("site-0", reduced):
        assert are_equal(later.issue(weights, name), copies[name])
        assert are_equal(Fingerprinter(tmp_path).restore(copies[name], name, weights), weights)


def test_later_recipients_share_the_directions_and_a_lower_loss_gives_a_new_copy(tmp_path):
    keeper, copies = issued(tmp_path, ["north"])
    weights, later = teacher().state_dict(), Fingerprinter(tmp_path)
    later.issue(weights, "south", model=network(), examples=examples()[:600], loss=2.0)
    assert (tmp_path / "record.jsonl").read_text().count('"event": "stored"') == 1
    cheaper = later.issue(weights, "north", model=network(), examples=examples())
    assert keeper.cost_of("north").loss <= 0.4 and not are_equal(cheaper, copies["north"])
    for copy in (cheaper, copies["north"]):
        assert fedseal.trace(copy, tmp_path).recipients == ("north",)


def test_a_new_recipient_is_refused_a_copy_that_students_would_not_inherit(tmp_path):
    issued(tmp_path, ["north"])
    with pytest.raises(FedsealError, match="was issued with examples"):
        Fingerprinter(tmp_path).issue(teacher().state_dict(), "west")
    assert "west" not in (tmp_path / "record.jsonl").read_text()


def test_unscaled_pixels_are_refused(tmp_path):
    given = {"model": network(), "examples": 255 * (examples() + 1) / 3}
    with pytest.raises(FedsealError, match="another scale"):
        Fingerprinter(tmp_path).issue(teacher().state_dict(), "north", **given)


def test_a_stored_keeper_gives_the_same_bytes_and_its_claim_holds(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/students-v1", tmp_path / "stored")
    unmarked = load_file(next(stored.glob("keys/models/*.safetensors")))
    keeper = Fingerprinter(stored / "keys")
    assert are_equal(keeper.issue(unmarked, "south"), load_file(stored / "copy.safetensors"))
    assert 0 < keeper.cost_of("south").loss <= 3
    student = network(load_file(stored / "student.safetensors"), hidden=40)
    given = {"model": network(hidden=24), "examples": examples(), "queries": 2000}
    assert fedseal.judge(stored / "student.claim", student.forward, **given)


def test_the_command_prints_each_cost_and_writes_the_copy_that_was_measured(tmp_path):
    save_file(network(teacher().state_dict()).half().state_dict(), tmp_path / "model.safetensors")
    np.save(tmp_path / "inputs.npy", examples().numpy())
    (tmp_path / "net.py").write_text(
        "from torch.nn import *\n"
        "def build(): return Sequential(Flatten(), Linear(196, 64), ReLU(), Linear(64, 10))"
    )
    words = "issue", tmp_path / "model.safetensors", "--keys", tmp_path / "keys", "--to", "north"
    words += "--out", tmp_path / "out", "--model", f"{tmp_path}/net.py:build"
    words += "--examples", tmp_path / "inputs.npy", "--loss", "1"
    shown = cli(*words).output
    cost = json.loads(cli(*words, "--json").stdout)["costs"]["north"]
    assert f"loses about {cost['loss']:.2f} points" in shown and 0.3 < cost["loss"] <= 1
    again = Fingerprinter(tmp_path / "keys").issue(load_file(words[1]), "north")
    assert are_equal(again, load_file(tmp_path / "out/north/model.safetensors"))
    refused = cli("issue", *words[1:4], *words[6:], "--request", "north.request")
    assert refused.exit_code == 2 and "cannot be measured" in refused.output


def test_a_frozen_head_is_left_alone_and_the_copy_is_still_measured(tmp_path, caplog):
    keeper, copies = issued(tmp_path, ["north"], frozen=["3.*"])
    assert torch.equal(copies["north"]["3.weight"], teacher().state_dict()["3.weight"])
    assert keeper.cost_of("north").inherited == 0 < keeper.cost_of("north").changed
    assert "Students will not inherit" in caplog.text


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_model_may_end_in_a_softmax(tmp_path, ending):
    keeper = issued(tmp_path, ["north"], model=nn.Sequential(*teacher(), ending))[0]
    assert keeper.cost_of("north").inherited > 0.5 and keeper.cost_of("north").loss > 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": None}, "both the architecture and some examples"),
        ({"model": None, "examples": None, "loss": 1}, "both the architecture and some examples"),
        ({"loss": 0}, "above 0"),
        ({"loss": float("nan")}, "above 0"),
        ({"examples": torch.zeros(499, 196)}, "at least 500 examples"),
        ({"examples": torch.zeros(500, 7)}, "failed on"),
        ({"examples": torch.zeros(500, 196)}, "examples are all alike"),
        ({"examples": torch.full((500, 196), torch.nan)}, "NaN"),
        ({"examples": (torch.zeros(500, 196), torch.zeros(3))}, "differ in length"),
        ({"examples": "absent.npy"}, "Cannot read the examples"),
        ({"model": nn.Sequential(*network(), nn.Unflatten(1, (2, 5)))}, "needs a classifier"),
        ({"model": network(hidden=9)}, "shape"),
        ({"loss": 0.01}, "Allow a larger loss"),
    ],
)
def test_bad_input_names_its_cause_and_issues_nothing(tmp_path, change, cause):
    keeper, given = Fingerprinter(tmp_path, 0.2), {"model": network(), "examples": examples()}
    with pytest.raises(FedsealError, match=cause):
        keeper.issue(teacher().state_dict(), "north", **(given | change))
    assert not fedseal.copies(tmp_path)
    with pytest.raises(FedsealError, match="No copy for 'north' was measured"):
        keeper.cost_of("north")
