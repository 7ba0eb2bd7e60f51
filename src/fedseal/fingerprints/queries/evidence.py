"""Scoring a suspect's answers: the refitted move is the direction that is set against the noise."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.fingerprints.copies import marked_tensors
from fedseal.fingerprints.correlation import Correlation
from fedseal.fingerprints.decision import WORTH_CHECKING, Score
from fedseal.fingerprints.history import RecordedModel
from fedseal.fingerprints.images import IMAGE_FACTOR
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.inquiry import Direction, Inquiry, OnDirection
from fedseal.fingerprints.queries.surrogate import Surrogate

log = logging.getLogger("fedseal")
SCREENING_BUDGET = 4e8
"""The values of noise expanded at one test point before only the promising are followed up."""
_PIECE = 4096
_SHARE_SCREENED = 0.5
_PROMISING = 2.0
_PROMISING_ROUND = 4.0
_MOST_ROUNDS = 4
_NEXT_ROUNDS = 3
"""A late upload, or a client that blends in its last model, puts an image into one of these."""

Spans = Mapping[str, list[tuple[int, int]]]
Loader = Callable[[RecordedModel], Surrogate]


def scores_at_each_test_point(
    inquiry: Inquiry,
    architecture: Architecture,
    models: Sequence[RecordedModel],
    on_direction: OnDirection | None = None,
) -> Iterator[tuple[int, list[Score]]]:
    """The models are in the order of their rounds.

    The one nearest to the first answers guides the queries. Its direction only points to other
    rounds: a score that counts always comes from a refit of the round's own model.
    """
    issued = [model for model in models if model.secrets]

    def variants(model: RecordedModel) -> list[Surrogate]:
        return architecture.variants(Surrogate(architecture.module, model.weights, model.marking))

    variant = 0
    if architecture.has_variants:
        misfits = [inquiry.misfit(choice) for choice in variants(issued[-1])]
        variant = misfits.index(min(misfits))

    def load(model: RecordedModel) -> Surrogate:
        return variants(model)[variant]

    ranked = sorted(models, key=lambda m: inquiry.misfit(load(m))) if models[1:] else list(models)
    guide = next(model for model in ranked if model.secrets)
    tested = {guide: load(guide)}
    # The last model's scores tell whether the suspect may be the server's own mean.
    if issued[-1] not in tested:
        tested[issued[-1]] = load(issued[-1])
    for count in inquiry.test_points:
        inquiry.gather(count, tested[guide])
        guiding = inquiry.direction(tested[guide])
        for model in _promising_rounds(guiding, [m for m in issued if m not in tested]):
            if len(tested) <= _MOST_ROUNDS:
                tested[model] = load(model)
        scores = []
        for model, surrogate in tested.items():
            direction = guiding if model is guide else inquiry.direction(surrogate)
            if on_direction:
                on_direction(model.marking, direction)
            later = models[models.index(model) + 1 :]
            likely = [*later[:_NEXT_ROUNDS], *later[-1:], *[m for m in ranked if m in later][:1]]
            checked = list(dict.fromkeys(likely))
            scores += _scores(inquiry, direction, model, surrogate, checked, load)
        highest = max(abs(score.z) - score.explained for score in scores)
        progress = {"count": count, "unit": inquiry.unit, "z": highest, "scores": scores}
        log.info("%(count)d %(unit)s: the highest score is %(z).1f.", progress)
        yield count, scores


def _promising_rounds(direction: Direction, models: list[RecordedModel]) -> list[RecordedModel]:
    budget = SCREENING_BUDGET / max(len(models), 1)
    hints = {m: max(z_scores(direction, m.marking, m.secrets, budget).values()) for m in models}
    return sorted((m for m in models if hints[m] > _PROMISING_ROUND), key=lambda m: -hints[m])


def _scores(
    inquiry: Inquiry,
    direction: Direction,
    model: RecordedModel,
    surrogate: Surrogate,
    later: Sequence[RecordedModel],
    load: Loader,
) -> list[Score]:
    marking = model.marking
    found = z_scores(direction, marking, model.secrets)
    scores = {name: Score(name, marking.id, z) for name, z in found.items()}
    secrets = {name: model.secrets[name] for name, z in found.items() if abs(z) > WORTH_CHECKING}
    for other in later if secrets else ():
        move = inquiry.direction_towards(load(other), surrogate)
        # Only as much of the later model's image counts as the suspect has of its move.
        likeness = abs(_product(move, direction)) / (_length(move) * _length(direction))
        for name, z in z_scores(move, marking, secrets).items():
            explained = max(scores[name].explained, IMAGE_FACTOR * likeness * abs(z))
            scores[name] = replace(scores[name], explained=explained)
    for name in secrets.keys() & model.in_missing_model:
        copy = dict(model.weights) | marked_tensors(model.weights, marking, secrets[name])
        move = inquiry.direction_towards(load(replace(model, weights=copy)), surrogate)
        whole = z_scores(move, marking, {name: secrets[name]})[name] * _length(move)
        share = found[name] * _length(direction) / whole if whole > 0 else 0.0
        scores[name] = replace(scores[name], share=share)
    return list(scores.values())


def _product(first: Direction, second: Direction) -> float:
    return sum(float(first[name] @ second[name]) for name in first.keys() & second.keys())


def _length(direction: Direction) -> float:
    return max(math.sqrt(_product(direction, direction)), 1e-30)


def z_scores(
    direction: Direction,
    marking: Marking,
    secrets: Mapping[str, bytes],
    budget: float | None = None,
) -> dict[str, float]:
    """Past the budget, all are tested where the direction is largest, and the promising on all.

    Unless a budget is given, that first test covers enough of the direction to miss no leaker.
    """
    squares = {n: _squares_by_piece(direction[n]) for n in direction if n in marking.scales}
    whole = {name: [(0, len(own) * _PIECE)] for name, own in squares.items()}

    def along(spans: Spans, own: Mapping[str, bytes]) -> dict[str, float]:
        correlation = Correlation(marking, own)
        for name in spans if own else ():
            values = direction[name]
            for start, end in spans[name]:
                correlation.add(name, start, values[None, start:end])
        return correlation.z_scores()

    affordable = math.ceil((budget or SCREENING_BUDGET) / len(secrets) / _PIECE)
    if sum(map(len, squares.values())) <= affordable:
        return along(whole, secrets)
    found = along(_largest_pieces(squares, affordable, 0 if budget else _SHARE_SCREENED), secrets)
    return found | along(whole, {n: secrets[n] for n, z in found.items() if abs(z) > _PROMISING})


def _squares_by_piece(values: Tensor) -> Tensor:
    return F.pad(values, (0, -len(values) % _PIECE)).view(-1, _PIECE).norm(dim=1).square()


def _largest_pieces(squares: Mapping[str, Tensor], count: int, share: float) -> Spans:
    """At least `count` pieces, which hold at least this share of the squared length."""
    ranked = torch.cat(list(squares.values())).sort(descending=True).values
    count = max(count, int((ranked.cumsum(0) < share * ranked.sum()).sum()))
    least = ranked[count - 1].clamp_min(1e-37)
    spans = {}
    for name, own in squares.items():
        edges = F.pad((own >= least).int(), (1, 1)).diff().nonzero().view(-1, 2) * _PIECE
        if len(edges):
            spans[name] = [(start, end) for start, end in edges.tolist()]
    return spans
