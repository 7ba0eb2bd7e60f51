"""Asking a model that answers with numbers: scores of any kind, or labels."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.inputs import random_inputs, tied_inputs
from fedseal.fingerprints.queries.inquiry import Inquiry
from fedseal.fingerprints.queries.kalman import KalmanRefit
from fedseal.fingerprints.queries.refit import Block, LeastSquaresRefit, Refit
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.models.calls import Inputs, tensors_in
from fedseal.models.weights import Weights
from fedseal.randomness import generator
from fedseal.suspects.answer_forms.rows import Answers
from fedseal.suspects.answer_forms.scores import column_means, form_of
from fedseal.suspects.batches import count_of, rows_of, slices
from fedseal.suspects.preparations import preparation_of
from fedseal.suspects.transcripts.answer_kinds import ScoreRow, single_inputs, stacked
from fedseal.suspects.transcripts.transcript import Transcript

_FIRST_QUERIES = 32
_FIRST_TEST_POINT = 125
_LARGE_MODEL = 1_000_000
_DEFAULT_QUERIES = {"labels": 5000, "scores": 2000}
_DEFAULT_IF_LARGE = 1000
_BLOCK = 250
_VALUES_IN_BLOCK = 1 << 21
_MOST_SCORES, _SCORES_IF_LARGE = 128, 2
_SAME_HEAD = 0.95
"""Scores that correlate less with the model's own are taken to come from a new last layer."""
_ALIKE = 0.5
_HEAD_QUERIES = 500
_UNINFORMATIVE = 0.3


class ScoreInquiry(Inquiry):
    """Sends random inputs, and refits unmarked models to the answers."""

    def __init__(
        self,
        transcript: Transcript[ScoreRow],
        examples: Inputs,
        surrogate: Surrogate,
        cap: int | None,
    ) -> None:
        """`surrogate` is any of the unmarked models. It seeds the queries."""
        self._transcript, self._examples, self._seed = transcript, examples, surrogate.marking.id
        self._is_large = surrogate.size > _LARGE_MODEL
        self._fits: dict[Surrogate, tuple[Refit, int]] = {}
        self._count = min(_FIRST_QUERIES, transcript.limit(cap) or _FIRST_QUERIES)
        transcript.extend(self._count, self._random)
        sent, self._first = stacked(transcript.exchanges[: self._count])
        self._prepare = preparation_of(sent, partial(_disagreement, surrogate, self._first))
        self._probe = self._prepare(sent)
        self._form = form_of(self._first, _outputs(surrogate, self._probe))
        self.method = "labels" if self._form.link == "label" else "scores"
        default = _DEFAULT_IF_LARGE if self._is_large else _DEFAULT_QUERIES[self.method]
        self.plan_tests(_FIRST_TEST_POINT, transcript.limit(cap), default)
        self.answers_supplied_by_user = not transcript.is_live
        self.saved_at = transcript.path if transcript.is_live else None
        self._needs_ties = self.method == "labels"
        if self._form.rounding and self._form.link in ("softmax", "sigmoid"):
            lost = (self._form.values(self._first)[0] == 0).all(1)  # rounded to 0 or 1
            self._needs_ties = float(lost.float().mean()) > _UNINFORMATIVE
        self._notes: list[str] = []

    def misfit(self, surrogate: Surrogate) -> float:
        outputs = _outputs(surrogate, self._probe)
        if self.method == "scores":
            return 1 - self._form.agreement(self._first, outputs)[0]
        scores, labels = self._form.ours(outputs), self._form.labels(self._first)
        return float((scores.amax(1) - scores[torch.arange(len(labels)), labels]).mean())

    def gather(self, count: int, guide: Surrogate) -> None:
        while self._count < count:
            make: Callable[[int], list[Inputs]] = self._random
            end = count
            if self._needs_ties:
                make, end = partial(self._tied, guide), self._block_end(self._count, count)
            self._transcript.extend(end, make)
            self._count = end

    def direction(self, surrogate: Surrogate) -> Weights:
        return self._refitted(surrogate).direction()

    def direction_towards(self, other: Surrogate, surrogate: Surrogate) -> Weights:
        refit = self._refitted(surrogate)
        imitation = self._empty_refit(refit.surrogate, labels=False)
        other = other.changed({n: refit.surrogate.weights[n] for n in refit.surrogate.head})
        for rows in self._blocks(0):
            block = self._block(refit, rows)
            target = block.measure(_outputs(other, block.inputs), slice(None))
            measure = partial(_less, block.measure, target)
            imitation.add(Block(block.inputs, measure))
        return imitation.direction()

    def finish(self) -> list[str]:
        notes = self._transcript.finish()
        if self.method == "labels":
            labels = self._form.labels(self._rows(slice(self._count))[1])
            if len(labels.unique()) == 1:
                raise CannotCheck(
                    "The suspect gave one label to every query, which shows nothing. Check that "
                    "--examples has the form and the range of its real inputs."
                )
        return notes + self._notes[:1]

    def _rows(self, rows: slice) -> tuple[Inputs, Answers]:
        """The inputs as the suspect's model saw them, and its answers."""
        inputs, answers = stacked(self._transcript.exchanges[rows])
        return self._prepare(inputs), answers

    def _random(self, count: int) -> list[Inputs]:
        return single_inputs(random_inputs(self._examples, count, self._generator()))

    def _tied(self, guide: Surrogate, count: int) -> list[Inputs]:
        weights = self._refitted(guide).weights() if self.method == "labels" else {}

        def scores(inputs: Inputs) -> Tensor:
            rows = self._form.ours(guide.run(self._prepare(inputs), weights))
            return F.pad(rows, (1, 0)) if rows.shape[1] == 1 else rows

        return single_inputs(tied_inputs(self._examples, count, self._generator(), scores))

    def _generator(self) -> torch.Generator:
        return generator(0, "queries", self._seed, len(self._transcript))

    def _block_end(self, start: int, limit: int) -> int:
        """Labels come in small blocks at first, while each block still moves the ties much."""
        size = min(max(start // 3, _FIRST_QUERIES), _BLOCK) if self.method == "labels" else _BLOCK
        if self.method == "scores" and not self._is_large:  # its block is in memory all at once
            values = sum(tensor[0].numel() for tensor in tensors_in(self._examples))
            size = min(size, max(_VALUES_IN_BLOCK // values, 8))
        return min(start + size, limit)

    def _blocks(self, start: int) -> Iterator[slice]:
        while start < self._count:
            yield slice(start, start := self._block_end(start, self._count))

    def _refitted(self, surrogate: Surrogate) -> Refit:
        refit, done = self._fits.get(surrogate, (None, 0))
        if refit is None or (refit.surrogate.head and done < min(self._count, _HEAD_QUERIES)):
            refit, done = self._empty_refit(self._with_head(surrogate), self.method == "labels"), 0
        for rows in self._blocks(done):
            refit.add(self._block(refit, rows))
        self._fits[surrogate] = refit, self._count
        return refit

    def _empty_refit(self, surrogate: Surrogate, labels: bool) -> Refit:
        if self.method == "labels" or self._is_large:
            return KalmanRefit(surrogate, self._probe, labels)
        return LeastSquaresRefit(surrogate, self._probe)

    def _block(self, refit: Refit, rows: slice) -> Block:
        form, (inputs, answers) = self._form, self._rows(rows)
        if self.method == "labels":
            scores = form.ours(_outputs(refit.surrogate.changed(refit.weights()), inputs))
            given = F.one_hot(form.labels(answers), scores.shape[1])
            rival = scores.masked_fill(given.bool(), -torch.inf).argmax(1)
            sides = given - F.one_hot(rival, scores.shape[1])
            return Block(inputs, lambda out, at: (form.ours(out) * sides[at]).sum(1, True))
        values, weights = form.values(answers)
        slope, shift = self._calibration(refit.surrogate)
        width = values.shape[1]
        most = _SCORES_IF_LARGE if self._is_large else _MOST_SCORES
        mix = torch.randn(width, most, generator=generator(0, "mix", rows.start))
        mix = torch.linalg.qr(mix)[0]

        def measure(outputs: Tensor, at: slice) -> Tensor:
            errors = form.centred(form.ours(outputs) - values[at] / slope - shift, weights[at])
            errors = errors * weights[at].sqrt()
            return errors @ mix if width > most else errors

        return Block(inputs, measure)

    def _calibration(self, surrogate: Surrogate) -> tuple[float, Tensor]:
        """A server may scale and shift its scores, as a temperature or a change of units does."""
        outputs = _outputs(surrogate, self._probe)
        correlation, slope = self._form.agreement(self._first, outputs)
        slope = slope if correlation > _ALIKE and not 0.8 < slope < 1.25 else 1.0
        values, weights = self._form.values(self._first)
        errors = self._form.centred(self._form.ours(outputs) - values / slope, weights)
        return slope, column_means(errors, weights) * (weights > 0).all(0)

    def _with_head(self, surrogate: Surrogate) -> Surrogate:
        correlation = 1 if self.method == "labels" else 1 - self.misfit(surrogate)
        if correlation > _SAME_HEAD:
            return surrogate
        if correlation < _ALIKE:
            self._notes.append(
                "The scores are unlike the unmarked model's. The suspect has a new last layer, is "
                "another model, or prepares its inputs in an unusual way, which --model must share."
            )
        inputs, answers = self._rows(slice(self._count))
        fitted = with_fitted_head(surrogate, inputs, *self._form.values(answers))
        ours = self._form.ours(_outputs(fitted, self._probe))
        if ours.shape != (theirs := self._form.values(self._first)[0]).shape:
            raise CannotCheck(
                f"The suspect gives {theirs.shape[1]} numbers for an input, and the model given "
                f"{ours.shape[1]}."
            )
        return fitted


def with_fitted_head(
    surrogate: Surrogate, inputs: Inputs, values: Tensor, weights: Tensor
) -> Surrogate:
    """The last linear layer by ridge regression, if the model has one and few scores are absent."""
    found = [surrogate.head_inputs(rows_of(inputs, rows)) for rows in slices(count_of(inputs))]
    if found[0] is None or float(weights.mean()) < 0.9:
        return surrogate
    name, features = found[0][0], torch.cat([part[1] for part in found if part]).double()
    if len(features) != len(values):
        return surrogate
    has_bias = surrogate.module.get_submodule(name).bias is not None
    mean, mean_value = features.mean(0) * has_bias, values.double().mean(0) * has_bias
    gram = (features - mean).T @ (features - mean)
    ridge = (1e-3 * gram.diag().mean() + 1e-12) * torch.eye(len(gram))
    matrix = torch.linalg.solve(gram + ridge, (features - mean).T @ (values - mean_value))
    head = {f"{name}.weight": matrix.T.contiguous()}
    head |= {f"{name}.bias": mean_value - mean @ matrix} if has_bias else {}
    head = {name: tensor.to(surrogate.device, torch.float32) for name, tensor in head.items()}
    return surrogate.changed(head, are_new_head=True)


def _disagreement(surrogate: Surrogate, answers: Answers, inputs: Inputs) -> float:
    """From 0 if the model gives these answers for these inputs, to 1 if they are unrelated."""
    outputs = _outputs(surrogate, inputs)
    form = form_of(answers, outputs)
    if form.link != "label":
        return 1 - form.agreement(answers, outputs)[0]
    labels = form.labels(answers)
    # Always guessing the commonest label explains nothing.
    uncommon = len(labels) - int(labels.bincount().max())
    return int((form.ours(outputs).argmax(1) != labels).sum()) / uncommon if uncommon else 1.0


def _less(
    measure: Callable[[Tensor, slice], Tensor], target: Tensor, outputs: Tensor, rows: slice
) -> Tensor:
    return measure(outputs, rows) - target[rows]


@torch.no_grad()
def _outputs(surrogate: Surrogate, inputs: Inputs) -> Tensor:
    return torch.cat([surrogate.run(rows_of(inputs, rows)) for rows in slices(count_of(inputs))])
