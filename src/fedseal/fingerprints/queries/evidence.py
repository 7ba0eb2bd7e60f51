"""The test at each look: how far the answers' direction lies along each recipient's offset."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.errors import CannotCheck
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import NoiseStream
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.inquiry import Inquiry
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.result import Score
from fedseal.models.weights import Weights

log = logging.getLogger("fedseal")
SCREENING_BUDGET = 4e8
"""The values of noise expanded at one look before only the promising are followed up."""
_PIECE = 4096
_PROMISING = 2.0
_PROMISING_ROUND = 4.0
_MOST_ROUNDS = 4
_WORTH_CHECKING = 4.5


@dataclass(frozen=True)
class Candidate:
    """An unmarked model, and the secrets of those who were sent a copy of it."""

    marking: Marking
    weights: Callable[[], Mapping[str, Tensor]]
    secrets: Mapping[str, bytes]


def scores_at_each_test_point(
    inquiry: Inquiry, architecture: Architecture, candidates: Sequence[Candidate]
) -> Iterator[tuple[int, list[Score]]]:
    """The candidates are in the order of their rounds.

    The one nearest to the first answers guides the queries. Its direction only points to other
    rounds: a score that counts always comes from a refit of the round's own model.
    """
    issued = [candidate for candidate in candidates if candidate.secrets]
    variants = architecture.variants(_loaded(architecture, issued[-1]))
    variant = variants.index(min(variants, key=inquiry.misfit)) if len(variants) > 1 else 0

    def load(candidate: Candidate) -> Surrogate:
        return architecture.variants(_loaded(architecture, candidate))[variant]

    nearest = min(issued, key=lambda c: inquiry.misfit(load(c))) if issued[1:] else issued[0]
    tested = [(nearest, load(nearest))]
    for count in inquiry.test_points:
        inquiry.gather(count, tested[0][1])
        guiding = inquiry.direction(tested[0][1])
        others = [c for c in issued if all(c is not known for known, _ in tested)]
        budget = SCREENING_BUDGET / max(len(others), 1)
        hints = [(max(z_scores(guiding, c, budget).values()), c) for c in others]
        for hint, candidate in sorted(hints, key=lambda pair: -pair[0]):
            if hint > _PROMISING_ROUND and len(tested) < _MOST_ROUNDS:
                tested.append((candidate, load(candidate)))
        scores = []
        for candidate, surrogate in tested:
            direction = guiding if candidate is nearest else inquiry.direction(surrogate)
            found = z_scores(direction, candidate)
            later = candidates[next(i for i, c in enumerate(candidates) if c is candidate) + 1 :]
            if later and max(found.values()) > _WORTH_CHECKING:
                checked = [*later[:2], *later[2:][-1:]]
                moves = (inquiry.direction_towards(load(other), surrogate) for other in checked)
                explained = [_explained_by(move, direction, candidate) for move in moves]
                found = {name: z - max(e[name] for e in explained) for name, z in found.items()}
            scores += [Score(name, candidate.marking.id, z) for name, z in found.items()]
        look = {"count": count, "unit": inquiry.unit, "z": max(score.z for score in scores)}
        log.info("%(count)d %(unit)s: the highest score is %(z).1f.", look | {"scores": scores})
        yield count, scores


def _loaded(architecture: Architecture, candidate: Candidate) -> Surrogate:
    return Surrogate(architecture.module, candidate.weights(), candidate.marking)


def _explained_by(move: Weights, direction: Weights, candidate: Candidate) -> dict[str, float]:
    """How much of each score a later model could account for.

    A later model holds a trace of every uploader's offset, which a thief can add or subtract. The
    share is twice the cosine, because two refits of one change agree only in part.
    """

    def product(first: Weights, second: Weights) -> float:
        return sum(float(first[name] @ second[name]) for name in first.keys() & second.keys())

    lengths = math.sqrt(product(move, move) * product(direction, direction))
    share = min(1.0, 2 * abs(product(move, direction)) / lengths) if lengths else 0.0
    return {name: share * abs(z) for name, z in z_scores(move, candidate).items()}


def z_scores(
    direction: Weights, candidate: Candidate, budget: float | None = None
) -> dict[str, float]:
    """`<direction, noise> / |direction|`, which is standard normal for an innocent recipient.

    Past the budget, all are tested where the direction is largest, and the promising on all of it.
    """
    direction = {n: values for n, values in direction.items() if n in candidate.marking.scales}
    whole = [(name, 0, len(values)) for name, values in direction.items()]
    affordable = (budget or SCREENING_BUDGET) / len(candidate.secrets)
    if sum(end for *_, end in whole) <= affordable:
        return _along(direction, whole, candidate.marking, candidate.secrets)
    spans = _largest_pieces(direction, math.ceil(affordable / _PIECE))
    found = _along(direction, spans, candidate.marking, candidate.secrets)
    promising = {name: candidate.secrets[name] for name, z in found.items() if z > _PROMISING}
    return found | _along(direction, whole, candidate.marking, promising)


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


def _along(
    direction: Weights,
    spans: list[tuple[str, int, int]],
    marking: Marking,
    secrets: Mapping[str, bytes],
) -> dict[str, float]:
    products, squares = dict.fromkeys(secrets, 0.0), 0.0
    for name, start, end in spans:
        values = direction[name][start:end]
        squares += float(values.norm(dtype=torch.float64)) ** 2
        noise = torch.empty(len(values))
        for recipient, secret in secrets.items():
            NoiseStream(secret, marking.id, name, start).fill(noise.numpy())
            products[recipient] += float(values @ noise)
    if not math.isfinite(squares):
        raise CannotCheck("Fitting the model to the suspect's answers gave NaN or infinity.")
    return {
        name: total / math.sqrt(squares) if squares else 0.0 for name, total in products.items()
    }
