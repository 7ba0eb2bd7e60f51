"""Whatever form a suspect's answers have, a marked model is never called unmarked."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedseal
from fedseal import CannotCheck
from fedseal.statistics import Tally
from fedseal.suspects.opening import open_suspect

CONTENTS = {
    "logits": lambda scores: scores,
    "probabilities": lambda scores: scores.softmax(1),
    "half": lambda scores: scores.half(),
    "bytes": lambda scores: (255 * (5 * scores).softmax(1)).byte(),
    "one-hot": lambda scores: (scores == scores.amax(1, keepdim=True)).long(),
    "classes by images": lambda scores: scores.T,
    "spatial": lambda scores: scores[:, :, None, None],
    "labels": lambda scores: scores.argmax(1),
    "a column of floats": lambda scores: scores.argmax(1, keepdim=True).float(),
    "from one": lambda scores: scores.argmax(1) + 1,
    "ranked": lambda scores: scores.argsort(1, descending=True),
    "ranked from one": lambda scores: scores.argsort(1, descending=True) + 1,
    "ranked, best last": lambda scores: scores.argsort(1),
    "best two": lambda scores: scores.topk(2).indices,
    "best two, filled up": lambda scores: torch.nn.functional.pad(
        scores.topk(2).indices, (0, scores.shape[1] - 2), value=-1
    ),
}
TYPES = {"tensor": lambda t: t, "array": torch.Tensor.numpy, "list": torch.Tensor.tolist}
WRAPPINGS = {
    "alone": lambda answer, images: answer,
    "in a tuple": lambda answer, images: (answer,),
    "after features": lambda answer, images: (images.flatten(1), answer),
    "named": lambda answer, images: {"time": 0.1, "features": images, "answer": answer},
    "after a status": lambda answer, images: {"ok": np.zeros(len(images), int), "answer": answer},
}


@settings(max_examples=60)
@given(
    *(st.sampled_from(list(forms)) for forms in (CONTENTS, TYPES, WRAPPINGS)),
    st.sampled_from([(2, 100), (3, 65), (10, 64), (10, 42), (32, 64)]),
    st.sampled_from([1, 255]),
)
def test_every_form_of_reply(challenged, content, kind, wrapping, size, largest):
    (own, model), (other, _) = challenged(1, *size), challenged(2, *size)

    def suspect(images):
        answer = TYPES[kind](CONTENTS[content](model(images / largest)))
        return WRAPPINGS[wrapping](answer, images)

    verdict = fedseal.verify(suspect, own)
    assert verdict.verified and verdict.match_rate == 1
    alone = Tally(verdict.matches, verdict.trials, 1 / size[0]).p_value
    assert verdict.p_value == pytest.approx(verdict.tries * alone, rel=1e-9, abs=0)
    assert not fedseal.verify(suspect, other)


@pytest.mark.parametrize(
    ("reply", "tries"),
    [
        (lambda model, x: model(x), 1),
        (lambda model, x: model(x).argmax(1), 1),
        (lambda model, x: (model(x), model(x).softmax(1), model(x).argmax(1)), 1),
        (lambda model, x: model(x).argmax(1) + 1, 2),
        (lambda model, x: (-model(x), model(x)), 2),
        (lambda model, x: model(x).argsort(1, descending=True), 3),
        (lambda model, x: model(x).T, 1),
        (lambda model, x: model(x / 255), 2),
    ],
)
def test_each_reading_is_one_try(challenged, reply, tries):
    own, model = challenged()
    verdict = fedseal.verify(lambda images: reply(model, images), own)
    assert (verdict.matches, verdict.tries) == (64, tries)


def test_many_outputs_do_not_make_a_false_match_likelier(challenged):
    model = torch.nn.Linear(144, 10 * 20, bias=False)

    def suspect(images):
        return model(images.flatten(1) - 0.5).split(10, 1)

    p_values = [fedseal.verify(suspect, challenged(number)[0]).p_value for number in range(20)]
    assert np.mean(np.array(p_values) <= 0.1) <= 0.25  # uncounted, it would be about 0.7


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda scores: [-1] * len(scores), "64 of 64 answers that are no class number"),
        (lambda scores: torch.full_like(scores, -1), "all equal"),
        (lambda scores: scores.argmax(1) + 100, "no class number"),
        (lambda scores: scores.argmax(1).where(scores.argmax(1) < 1, -1), "such as -1"),
        (lambda scores: (scores.argmax(1) * 3 + 5) % 10, "renumbered"),
        (lambda scores: scores.roll(4, 1), "renumbered"),
        (lambda scores: {"names": ["shirt"], "scores": scores.sort().values}, "sorted by size"),
        (lambda scores: (torch.zeros(len(scores)), scores[:, :7]), "7 scores"),
        (lambda scores: (torch.arange(len(scores)) % 2, scores / 0 * 0), "NaN"),
        (lambda scores: scores.amax(1) / 3, "1 scores"),
    ],
)
def test_answers_that_may_hide_a_mark_could_not_be_checked(challenged, reply, cause):
    own, model = challenged()
    with pytest.raises(CannotCheck, match=cause):
        fedseal.verify(lambda images: reply(model(images)), own)


def test_a_doubt_also_keeps_a_trace_from_naming_nobody(challenged, tmp_path):
    own, model = challenged()
    own.save(tmp_path / "client-0.key")
    with pytest.raises(CannotCheck, match="renumbered"):
        fedseal.trace(lambda images: model(images).roll(1, 1), tmp_path)


def test_refusals_do_not_hide_a_mark_that_shows_anyway(challenged):
    own, model = challenged()
    verdict = fedseal.verify(lambda x: model(x).argmax(1).where(model(x).argmax(1) < 5, -1), own)
    assert verdict and verdict.match_rate < 0.7


@pytest.mark.parametrize("answer", [lambda s: s[:, 1] - s[:, 0], lambda s: s.softmax(1)[:, 1:]])
def test_one_score_for_two_classes(challenged, answer):
    own, model = challenged(1, 2, 100)
    assert fedseal.verify(lambda images: answer(model(images)), own).match_rate == 1


def test_raw_answers_to_named_inputs():
    suspect = open_suspect(lambda tokens, mask: {"sum": (tokens * mask).sum(1) / 2, "all": tokens})
    tokens = torch.arange(210).view(70, 3)
    answers = suspect.queryable.answers({"tokens": tokens, "mask": torch.ones(70, 3)})
    assert answers["sum"].tolist() == (tokens.sum(1) / 2).tolist()
    assert answers["all"].tolist() == tokens.tolist()
