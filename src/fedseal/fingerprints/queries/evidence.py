"""Scoring a suspect's answers: the refitted move is the direction that is set against the noise."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch.nn import functional as F

from fedseal.fingerprints.copies import marked_tensors
from fedseal.fingerprints.correlation import Correlation
from fedseal.fingerprints.decision import WORTH_CHECKING, Score
from fedseal.fingerprints.history import RecordedModel
from fedseal.fingerprints.images import IMAGE_FACTOR
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.inquiry import Inquiry, OnDirection
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal")
SCREENING_BUDGET = 4e8
"""The values of noise expanded at one test point before only the promising are followed up."""
_PIECE = 4096
_PROMISING = 2.0
_PROMISING_ROUND = 4.0
_MOST_ROUNDS = 4
_NEXT_ROUNDS = 3
"""A late upload, or a client that blends in its last model, puts an image into one of these."""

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

    choices = variants(issued[-1])
    variant = choices.index(min(choices, key=inquiry.misfit)) if len(choices) > 1 else 0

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


def _promising_rounds(direction: Weights, models: list[RecordedModel]) -> list[RecordedModel]:
    budget = SCREENING_BUDGET / max(len(models), 1)
    hints = {m: max(z_scores(direction, m.marking, m.secrets, budget).values()) for m in models}
    return sorted((m for m in models if hints[m] > _PROMISING_ROUND), key=lambda m: -hints[m])


def _scores(
    inquiry: Inquiry,
    direction: Weights,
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


def _product(first: Weights, second: Weights) -> float:
    return sum(float(first[name] @ second[name]) for name in first.keys() & second.keys())


def _length(direction: Weights) -> float:
    return max(math.sqrt(_product(direction, direction)), 1e-30)


def z_scores(
    direction: Weights, marking: Marking, secrets: Mapping[str, bytes], budget: float | None = None
) -> dict[str, float]:
    """Past the budget, all are tested where the direction is largest, and the promising on all."""
    direction = {name: values for name, values in direction.items() if name in marking.scales}
    whole = [(name, 0, len(values)) for name, values in direction.items()]

    def along(spans: list[tuple[str, int, int]], own: Mapping[str, bytes]) -> dict[str, float]:
        correlation = Correlation(marking, own)
        for name, start, end in spans:
            correlation.add(name, start, direction[name][None, start:end])
        return correlation.z_scores()

    affordable = (budget or SCREENING_BUDGET) / len(secrets)
    if sum(end for *_, end in whole) <= affordable:
        return along(whole, secrets)
    found = along(_largest_pieces(direction, math.ceil(affordable / _PIECE)), secrets)
    return found | along(whole, {n: secrets[n] for n, z in found.items() if abs(z) > _PROMISING})


def _largest_pieces(direction: Weights, count: int) -> list[tuple[str, int, int]]:
    sizes = {
        name: F.pad(values, (0, -len(values) % _PIECE)).view(-1, _PIECE).norm(dim=1)
        for name, values in direction.items()
    }
    least = torch.cat(list(sizes.values())).topk(count).values[-1].clamp_min(1e-30)
    spans = []
    for name, size in sizes.items():
        edges = F.pad((size >= least).int(), (1, 1)).diff().nonzero().view(-1, 2) * _PIECE
        spans += [(name, start, end) for start, end in edges.tolist()]
    return spans
