"""What a suspect's numbers mean: logits, probabilities, the best few, or labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.errors import CannotCheck
from fedseal.suspects.answer_forms.rows import (
    Answers,
    are_probabilities,
    are_rankings,
    are_whole,
    flat,
)

_USUAL_ERROR = 0.05
"""In logits. A rounded probability counts fully when it is more precise than this."""
_TINY = 1e-30


def class_scores(outputs: Tensor) -> Tensor:
    """A single output decides between two classes by its sign."""
    rows = flat(outputs)
    return F.pad(rows, (1, 0)) if rows.shape[1] == 1 else rows


def _is_distribution(rows: Tensor) -> bool:
    return rows.shape[1] > 1 and are_probabilities(rows) and bool((rows.sum(1) < 1.06).all())


@dataclass(frozen=True)
class AnswerForm:
    """How one of the suspect's outputs follows from the model's own."""

    output: str
    link: str
    """label, raw, unit (length), sigmoid, softmax or log-softmax."""
    classes: int
    ranks: str | None = None
    """The output that says which classes the best few scores are of."""
    rounding: float = 0.0
    squashed: bool = False
    """Whether the model itself ends in a softmax or a sigmoid."""

    def labels(self, answers: Answers) -> Tensor:
        rows = flat(answers[self.output])
        found = rows.argmax(1) if _is_one_hot(rows) else rows[:, 0]
        if not ((found >= 0) & (found < max(self.classes, 2)) & (found == found.round())).all():
            raise CannotCheck(
                f"The suspect's labels are not class numbers from 0 to {max(self.classes, 2) - 1}."
            )
        return found.long()

    def values(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """The answers on the scale of `ours`, and how much each counts, from 0 to 1."""
        rows = flat(answers[self.output])
        if self.ranks:
            places = flat(answers[self.ranks]).long()
            if not ((places >= 0) & (places < self.classes)).all():
                raise CannotCheck("The suspect's best classes are not the model's class numbers.")
            rows = rows.new_full((len(rows), self.classes), -torch.inf).scatter(1, places, rows)
        given = rows.isfinite()
        if not given.any(1).all():
            raise CannotCheck("The suspect's scores hold NaN or infinity in place of an answer.")
        weights = torch.ones_like(rows)
        if self.link in ("softmax", "sigmoid"):
            slope = rows if self.link == "softmax" else rows * (1 - rows)
            error = self.rounding + (1e-7 if self.link == "sigmoid" else 0)
            weights = 1 / (1 + (error / slope / _USUAL_ERROR) ** 2 / 12)
            rows = rows.log() if self.link == "softmax" else rows.logit()
        given &= rows.isfinite()
        return rows.where(given, 0).float(), weights.where(given, 0).float()

    def ours(self, outputs: Tensor) -> Tensor:
        """The model's outputs, as logits where they stand for probabilities."""
        rows = flat(outputs)
        if self.link == "unit":
            return F.normalize(rows, dim=1)
        if self.squashed and self.link != "raw":
            is_sigmoid = self.link == "sigmoid" or rows.shape[1] == 1
            rows = rows.logit(1e-7) if is_sigmoid else rows.clamp_min(_TINY).log()
        if self.link == "label" or (self.link.endswith("softmax") and rows.shape[1] == 1):
            rows = class_scores(rows)
        return rows.log_softmax(1) if self.link.endswith("softmax") else rows

    def centred(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Logits matter up to a constant. A lone probability is compared as it is."""
        if not self.link.endswith("softmax"):
            return rows
        mean = (rows * weights).sum(1, True) / weights.sum(1, True).clamp_min(_TINY)
        return rows - mean * ((weights > 0).sum(1, True) > 1)

    def agreement(self, answers: Answers, outputs: Tensor) -> tuple[float, float]:
        """How the answers vary with the model's outputs: their correlation, and the slope."""
        (theirs, weights), ours = self.values(answers), self.ours(outputs)
        if theirs.shape != ours.shape:
            return 0.0, 1.0
        x, y = (self.centred(rows, weights) for rows in (ours, theirs))
        x, y = ((rows - column_means(rows, weights)) * weights.sqrt() for rows in (x, y))
        product = float((x * y).sum())
        return product / (float(x.norm() * y.norm()) + _TINY), product / (
            float(x.norm()) ** 2 + _TINY
        )


def column_means(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows * weights).sum(0) / weights.sum(0).clamp_min(_TINY)


def form_of(answers: Answers, outputs: Tensor) -> AnswerForm:
    """The reading of the first answers that agrees best with the model's `outputs` for them."""
    own = flat(outputs)
    squashed = are_probabilities(own)
    labels = {name for name, rows in answers.items() if _are_classes(flat(rows), own.shape[1])}
    forms = [
        AnswerForm(name, link, own.shape[1], ranks, _rounding(answers[name]), squashed)
        for name in answers
        if name not in labels
        for ranks in (
            None,
            *(n for n in sorted(labels) if _are_ranks(answers[n], answers[name], own)),
        )
        for link in _links(flat(answers[name]), bool(ranks))
    ]
    varying = [f for f in forms if len(answers[f.output].nan_to_num().unique(dim=0)) > 1]
    if varying:  # a near tie goes to the earlier and more particular reading
        fits = [form.agreement(answers, outputs)[0] for form in varying]
        return next(
            f for f, fit in zip(varying, fits) if fit >= max(fits) - 0.05 or max(fits) < 0.5
        )
    if labels:
        return AnswerForm(
            next(n for n in answers if n in labels), "label", own.shape[1], None, 0, squashed
        )
    raise CannotCheck("The suspect gave the same scores, or NaN, for every input.")


def _is_one_hot(rows: Tensor) -> bool:
    return rows.shape[1] > 1 and bool(
        ((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all()
    )


def _are_classes(rows: Tensor, classes: int) -> bool:
    """A label, or the best few in order. Other whole numbers are scores."""
    if rows.shape[1] == 1:
        return are_whole(rows)
    is_full_ranking = are_rankings(rows.cpu().numpy(), classes - 1) and bool(rows.min() >= 0)
    return _is_one_hot(rows) or is_full_ranking


def _are_ranks(ranks: Tensor, scores: Tensor, own: Tensor) -> bool:
    return flat(ranks).shape == flat(scores).shape and flat(ranks).shape[1] <= own.shape[1] > 1


def _links(rows: Tensor, are_best_few: bool) -> Iterator[str]:
    given = rows.nan_to_num(0, 0, 0)
    if are_probabilities(given):
        if _is_distribution(given) or are_best_few:
            yield "softmax"
        yield "sigmoid"
    elif given.max() <= 0 and (rows.nan_to_num(-torch.inf).logsumexp(1) < 1e-3).all():
        yield "log-softmax"
    if ((given.norm(dim=1) - 1).abs() < 1e-2).all():
        yield "unit"
    yield "raw"


def _rounding(rows: Tensor) -> float:
    given = rows.nan_to_num(0, 0, 0)
    for steps in (10, 100, 255, 1000, 10**4):
        if ((given * steps - (given * steps).round()).abs() < 2e-3).all():
            return 1 / steps
    return 0.0
