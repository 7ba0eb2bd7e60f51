"""Tracing students that were distilled from a copy."""

import copy
import math
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from student_support import (
    LOSS,
    NAMES,
    Served,
    examples,
    images,
    issued,
    network,
    student_of,
    teacher,
    trained,
)
from torch import nn

import fedseal
from fedseal import CannotCheck, Fingerprinter
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import history_of
from fedseal.fingerprints.inherited import InheritedOffset
from fedseal.fingerprints.queries import QueryOptions
from fedseal.fingerprints.students import by_examples
from fedseal.suspects.opening import open_suspect


@pytest.fixture(scope="module")
def leak(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keeper")
    copies = issued(folder)[1]
    leaked = network(copies["site-3"])
    return SimpleNamespace(folder=folder, copies=copies, copy=leaked, student=student_of(leaked))


def trace(suspect, folder, queries=2000, count=2000, **more):
    return fedseal.trace(suspect, folder, None, network(), examples()[:count], queries, **more)


def best_three(scores):
    return scores.softmax(1) * (scores >= scores.topk(3).values[:, -1:])


@pytest.mark.parametrize(
    "form",
    [
        lambda scores: scores,
        lambda scores: (scores / 4).softmax(1),
        lambda scores: scores.softmax(1).round(decimals=3),
        best_three,
    ],
    ids=["logits", "softened", "rounded", "best three"],
)
def test_a_student_names_the_leaker_as_an_indication(leak, form):
    served = Served(leak.student, form)
    found = trace(served, leak.folder)
    assert found.recipients == ("site-3",) and not found.conclusive
    assert served.asked <= 2000 and "did not draw the queries" in str(found)


def test_a_students_bare_weights_say_how_to_query_it(leak):
    narrower = trace(leak.student.state_dict(), leak.folder)
    assert not narrower and "If it is a student" in narrower.unchecked[-1]
    with pytest.raises(CannotCheck, match="If it is a student"):
        trace(nn.Linear(196, 10).state_dict(), leak.folder)


def test_a_student_at_temperature_1_is_traced_as_a_module(leak):
    assert trace(student_of(leak.copy, 1.0), leak.folder).recipients == ("site-3",)


def test_students_of_the_unmarked_model_and_of_another_keepers_copy_name_nobody(leak, tmp_path):
    other = network(issued(tmp_path, ["site-3"])[1]["site-3"])
    for model in (teacher(), other):
        found = trace(Served(student_of(model)), leak.folder)
        assert not found and max(found.scores.values()) < 4.5
        assert "used up --queries" in found.unchecked[0]


def test_the_scores_of_innocents_are_standard_normal(leak):
    (model,) = history_of(KeeperFolder(leak.folder)).models
    model.secrets.update({f"other-{n}": n.to_bytes(32) for n in range(2000)})
    answers = {"output": leak.student(examples()).detach().double()}
    scores = by_examples._Reader(network(), [model]).scores(examples(), answers)
    innocents = [score.z for score in scores if score.recipient.startswith("other")]
    assert abs(fmean(innocents)) < 0.1 and max(map(abs, innocents)) < 5
    assert math.sqrt(fmean(z * z for z in innocents)) == pytest.approx(1, abs=0.05)


def test_the_copy_itself_is_conclusive_with_many_examples_or_few(leak):
    for count in (2000, 8):
        found = trace(Served(leak.copy), leak.folder, 1000, count)
        assert found.recipients == ("site-3",) and found.conclusive
    found = trace(Served(leak.copy, lambda scores: scores.argmax(1)), leak.folder)
    assert found.recipients == ("site-3",) and found.method == "labels"


def test_a_few_examples_or_another_head_say_that_no_student_was_looked_for(leak):
    found = trace(Served(leak.student), leak.folder, 64, 8)
    assert not found and "200 natural inputs" in found.unchecked[0]
    found = trace(Served(leak.student, lambda scores: scores[:, :4]), leak.folder, 200)
    assert not found and "It gives 4 numbers" in found.unchecked[0]


def test_a_stopped_trace_goes_on_and_its_answers_are_traced_offline(leak, tmp_path):
    served = Served(leak.student, limit=300)
    with pytest.raises(CannotCheck):
        trace(served, leak.folder, 1000, answers=tmp_path / "saved")
    served.limit = math.inf
    assert trace(served, leak.folder, 700, answers=tmp_path / "saved").recipients == ("site-3",)
    assert served.asked <= 1020
    offline = fedseal.trace(tmp_path / "saved/examples", leak.folder, model=network())
    assert offline.recipients == ("site-3",)


def test_an_arbiter_repeats_the_test_on_examples_of_its_own(leak, tmp_path):
    file, given = tmp_path / "leak.claim", {"model": network(), "queries": 1000}
    fedseal.claim(Served(leak.student), file, keys=leak.folder, examples=examples()[:1000], **given)
    finding = fedseal.judge(file, Served(leak.student), examples=examples()[1000:], **given)
    assert finding and not finding.conclusive
    assert not fedseal.judge(file, Served(teacher()), examples=examples()[1000:], **given)


def test_a_claim_by_weights_needs_only_the_hash_of_the_offset(leak, tmp_path):
    torch.save(leak.copies["site-5"], tmp_path / "leak.pt")
    fedseal.claim(tmp_path / "leak.pt", tmp_path / "leak.claim", keys=leak.folder)
    assert b"inherited_offsets" not in (tmp_path / "leak.claim").read_bytes()
    assert fedseal.judge(tmp_path / "leak.claim", tmp_path / "leak.pt").conclusive


@pytest.mark.parametrize(
    "change",
    [{"directions": b"123"}, {"classes": (1, 1)}, {"classes": (-1, 0)}, {"step": math.inf}],
)
def test_a_malformed_offset_is_refused(change):
    fields = InheritedOffset.of("head", [0, 1], torch.randn(2, 3, 4), 0.4).model_dump()
    assert InheritedOffset(**fields).count == 6
    with pytest.raises(ValueError, match="validation error"):
        InheritedOffset(**(fields | change))


def test_a_student_of_a_later_model_does_not_name_those_whose_uploads_are_in_it(tmp_path):
    keeper, copies = issued(tmp_path, NAMES[:2])
    # The server forgets to restore, so the mean holds half of each offset.
    mean = {name: sum(own[name] for own in copies.values()) / 2 for name in copies["site-0"]}
    suspect, options = open_suspect(Served(student_of(network(mean)))), QueryOptions(network())

    def found():
        history = history_of(KeeperFolder(tmp_path), no_uploads=True)
        return by_examples.trace_examples(suspect, history, options, examples(), 1)[0]

    assert found()
    keeper.remember(mean)
    assert not found()


def test_a_text_classifier_with_keyword_inputs_is_traced(tmp_path):
    class Bag(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.words, self.head = nn.EmbeddingBag(196 * 2, width), nn.Linear(width, 10)

        def forward(self, input_ids):
            return self.head(10 * self.words(input_ids).relu())

    def tokens(part):
        return images(part)[0].flatten(1).add(torch.rand(196) / 100).topk(40).indices

    model = trained(Bag(48), tokens("owner"), images("owner")[1], 300)
    given = {"model": model, "examples": {"input_ids": tokens("keeper")}}
    keeper, leaked = Fingerprinter(tmp_path), copy.deepcopy(model)
    for name in NAMES[:3]:
        leaked.load_state_dict(keeper.issue(model.state_dict(), name, loss=LOSS, **given))
    targets = (leaked(inputs := tokens("thief")) / 4).softmax(1).detach()
    student = trained(Bag(32), inputs, targets, 600, 4.0)
    assert fedseal.trace(student.forward, tmp_path, queries=2000, **given).recipients == ("site-2",)
