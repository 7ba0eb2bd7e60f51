"""From every recipient's scores to who is named. Weights, scores and text share this one rule.

Later models hold an image of each uploader's offset, and so does whatever was made from them. A
recipient is named only on what its score has beyond what those images could explain.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

from fedseal.fingerprints.carried import MOST_OF_AN_OFFSET
from fedseal.fingerprints.correlation import chance_of, combined
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.result import RESEARCH_NOTE, Leak, Trace
from fedseal.statistics import CONCLUSIVE, THRESHOLD, corrected

WORTH_CHECKING = 4.5
"""Every threshold is higher, so the images of those who score less need not be measured."""
_SIDES = 2
"""A large negative score is evidence too: a thief took off more than its offset."""
_MEAN_NOTE = (
    "The suspect was trained from the last copies, and may be the server's own mean of uploads "
    "that it did not restore. Record the server's last model with Fingerprinter.remember(), and "
    "trace again. If those copies were never uploaded, give --no-uploads."
)
_MISSING_MODEL_NOTE = (
    "Part of an offset shows, but its recipient's uploads went into a model that the keeper does "
    "not hold, which could explain it. Record the server's last model with "
    "Fingerprinter.remember(), or put back what the folder has lost, and trace again."
)
_LATER_MODEL_NOTE = (
    "Most of an offset shows, but later models on record hold so much of it that the suspect could "
    "come from them. Restoring every upload prevents that."
)


@dataclass(frozen=True)
class Score:
    """How far the suspect lies along one recipient's offset on one model, in deviations."""

    recipient: str
    model_id: str
    z: float
    explained: float = 0.0
    """How much of it, of either sign, the offset's image in later models could account for."""
    share: float | None = None
    form: int = 0
    """Which reading of the suspect gave it."""

    @property
    def unexplained(self) -> float:
        return abs(self.z) - self.explained


def decide(
    history: History,
    scores: Sequence[Score],
    method: str,
    tries: int,
    perhaps_senders: Collection[str] = (),
) -> Trace:
    """Names those whose scores neither chance nor their own uploads can explain.

    Args:
        history: What the suspect was tested against.
        scores: One for each recipient, model and reading.
        method: What was tested: weights, scores, labels or text.
        tries: How many scores, or runs of them, had a chance to name somebody.
        perhaps_senders: Those who are not named because the suspect may be the server's own mean
            of their uploads.
    """
    tries = _SIDES * max(tries, 1)
    threshold = -NormalDist().inv_cdf(THRESHOLD / tries)
    models = {model.marking.id: model for model in history.models}
    series = _series(history, scores)
    best: dict[str, list[Score]] = {}
    for (name, _), own in sorted(series.items()):
        tests = _runs(own) if method == "weights" else ([score] for score in own)
        best[name] = max([*tests, best.get(name, own[:1])], key=_unexplained)
    highest = {name: max(_unexplained(run), 0.0) for name, run in best.items()}
    leaks, in_mean, in_missing_model = [], [], []
    for name in (name for name, z in highest.items() if z >= threshold):
        if name in perhaps_senders:
            in_mean.append(name)
        elif _may_be_missing_model(best[name], models):
            in_missing_model.append(name)
        else:
            own = series[name, best[name][0].form]
            leak = _leak(best[name], own, models, threshold, tries)
            leaks.append(leak if method == "weights" else replace(leak, share=None))
    in_later_model = {
        score.recipient
        for score in scores
        if highest[score.recipient] < threshold <= score.z
        and (score.share or 0.0) > MOST_OF_AN_OFFSET
    }
    notes = [RESEARCH_NOTE] if history.is_research else []
    undecided = (
        (in_mean, _MEAN_NOTE),
        (in_missing_model, _MISSING_MODEL_NOTE),
        (in_later_model, _LATER_MODEL_NOTE),
    )
    notes += [note for names, note in undecided if names]
    found = Trace.of(leaks, method, highest, threshold, tries)
    return replace(found, notes=tuple(notes), undecided=sum(len(names) for names, _ in undecided))


def count_tests(history: History, scores: Sequence[Score]) -> int:
    return sum(len(list(_runs(own))) for own in _series(history, scores).values())


def worth_checking(history: History, scores: Sequence[Score]) -> set[str]:
    """The recipients who might be named, if their images were small."""
    return {
        name
        for (name, _), own in _series(history, scores).items()
        if max(map(_unexplained, _runs(own))) > WORTH_CHECKING
    }


def with_conclusiveness(found: Trace, history: History, single: Mapping[str, float]) -> Trace:
    """`single` has each leaker's score against its own model alone.

    Only that model is hashed into the offsets, so an accuser could have shaped any other.
    """
    leaks = []
    for leak in found.leaks:
        chance = corrected(chance_of(min(single.get(leak.recipient, 0.0), leak.z)), found.tries)
        leaks.append(replace(leak, conclusive=chance <= CONCLUSIVE and not history.is_research))
    conclusive = bool(leaks) and all(leak.conclusive for leak in leaks)
    return replace(found, leaks=tuple(leaks), conclusive=conclusive)


def _series(history: History, scores: Sequence[Score]) -> dict[tuple[str, int], list[Score]]:
    """Each recipient's scores in each reading, oldest first."""
    place = {model.marking.id: place for place, model in enumerate(history.models)}
    series: dict[tuple[str, int], list[Score]] = defaultdict(list)
    for score in sorted(scores, key=lambda score: place[score.model_id]):
        series[score.recipient, score.form].append(score)
    return series


def _runs(scores: list[Score]) -> Iterator[list[Score]]:
    """Each round, and overlapping runs of 2, 4, 8 or more, which a thief may have averaged."""
    yield from ([score] for score in scores)
    length = 2
    while length < 2 * len(scores):
        half = length // 2
        yield from (scores[start : start + length] for start in range(0, len(scores) - half, half))
        length *= 2


def _unexplained(run: list[Score]) -> float:
    return abs(combined(s.z for s in run)) - combined(s.explained for s in run)


def _may_be_missing_model(run: list[Score], models: Mapping[str, RecordedModel]) -> bool:
    """An image in a model that the keeper lacks cannot be measured, so only a whole copy counts."""
    if not any(score.recipient in models[score.model_id].in_missing_model for score in run):
        return False
    share = sum((s.share or 0.0) * max(1 - s.explained / abs(s.z), 0) for s in run if s.z)
    return share < MOST_OF_AN_OFFSET


def _leak(
    best: list[Score],
    own: list[Score],
    models: Mapping[str, RecordedModel],
    threshold: float,
    tries: int,
) -> Leak:
    def round_of(score: Score) -> int:
        return models[score.model_id].rounds[score.recipient]

    top, z = max(best, key=lambda score: score.unexplained), _unexplained(best)
    showing = [score for score in own if score.unexplained >= threshold]
    share = math.fsum(score.share or 0.0 for score in {*best, *showing})
    rounds = tuple(sorted(set(map(round_of, showing))))
    p_value = corrected(chance_of(z), tries)
    return Leak(top.recipient, round_of(top), top.model_id, z, p_value, share, rounds)
