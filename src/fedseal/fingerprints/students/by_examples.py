"""Tracing a student, by its answers to natural examples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.fingerprints.correlation import Correlation, chance_of
from fedseal.fingerprints.decision import WORTH_CHECKING, Score, decide
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.images import IMAGE_FACTOR
from fedseal.fingerprints.inherited import NOISE_NAME
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.inquiry import doubling
from fedseal.fingerprints.queries.opening import QueryOptions, answering
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.result import SUPPLIED_NOTE, Trace
from fedseal.fingerprints.students.classifier import Classifier, Pass, shuffled
from fedseal.fingerprints.students.moments import SimpleFunctions, direction_of
from fedseal.fingerprints.unrecorded_mean import perhaps_senders
from fedseal.models.calls import Inputs
from fedseal.suspects.answer_forms.rows import Answers
from fedseal.suspects.answer_forms.scores import class_scores, form_of
from fedseal.suspects.asking import Asking
from fedseal.suspects.batches import count_of, first_input, rows_of
from fedseal.suspects.kinds import SavedScores
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.transcripts.answer_kinds import ScoreRow, single_inputs, stacked
from fedseal.suspects.transcripts.transcript import Transcript

_FIRST_QUERIES, _FIRST_TEST_POINT, _DEFAULT_QUERIES = 32, 500, 20_000
_TEMPERATURES = (1.0, 4.0)
"""The thief's own is unknown. A student shows best when it is read near that."""
_CLEAR, _NOTABLE = 10.0, 0.01
_SUBFOLDER = "examples"


def trace_examples(
    suspect: Suspect, history: History, options: QueryOptions, examples: Inputs, methods: int
) -> tuple[Trace, int]:
    """Tests the inherited offsets, and also returns how many queries that spent."""
    tested = [model for model in history.issued if model.marking.inherited_offset]
    latest = tested[-1]
    shape = tuple(first_input(examples).shape[1:])
    module = Architecture(options.model, options.base, latest.weights, shape).module
    alike = [m for m in history.models if m.marking.scales.keys() == latest.marking.scales.keys()]
    history = replace(history, models=tuple(alike))
    reader = _Reader(module, alike)
    reader.classifier(latest, examples)  # if this fails, no query has been paid for
    transcript = _transcript(suspect, history, options, examples)
    examples = shuffled(examples, count_of(examples))
    limit = min(count_of(examples), transcript.limit(options.queries) or _DEFAULT_QUERIES)
    test_points = doubling(_FIRST_TEST_POINT, limit)
    pairs = sum(len(model.secrets) for model in alike if model in tested)
    tries = methods * len(_TEMPERATURES) * len(test_points) * pairs
    saved = len(transcript)
    best: dict[tuple[str, str], Score] = {}

    def next_examples(count: int) -> list[Inputs]:
        return single_inputs(rows_of(examples, slice(len(transcript), len(transcript) + count)))

    transcript.extend(_FIRST_QUERIES, next_examples)
    if cause := reader.obstacle(latest, *stacked(transcript.exchanges[:_FIRST_QUERIES])):
        transcript.finish()
        return Trace((), (), 0, unchecked=(cause,)), len(transcript) - saved + transcript.repeated
    for count in test_points:
        transcript.extend(count, next_examples)
        for score in reader.scores(*stacked(transcript.exchanges[:count])):
            key = score.recipient, score.model_id
            best[key] = max(best.get(key, score), score, key=lambda score: score.unexplained)
        scores = list(best.values())
        found = decide(history, scores, reader.method, tries, perhaps_senders(history, scores))
        unnamed = max((z for n, z in found.scores.items() if n not in found.recipients), default=0)
        is_notable = 2 * chance_of(unnamed) * tries < _NOTABLE
        if found and min(leak.z for leak in found.leaks) > _CLEAR and not is_notable:
            break
    notes = [*found.notes, *transcript.finish()]
    if found:
        notes.append(
            f"The offset that students inherit shows in the answers to {count} examples. The "
            "suspect is that copy, or learnt from its answers."
        )
        notes.append(SUPPLIED_NOTE)
    elif is_notable and not found.undecided:
        notes.append(
            f"After {count} examples, one score for the offset that students inherit stands out "
            "without naming its recipient. More examples may help."
        )
    elif not found.undecided:
        notes.append(f"No offset that students inherit shows in the answers to {count} examples.")
    if transcript.is_live and transcript.path:
        notes.append(f"The answers to {count} examples are saved in {transcript.path}.")
    return replace(found, notes=tuple(notes)), len(transcript) - saved + transcript.repeated


def _transcript(
    suspect: Suspect, history: History, options: QueryOptions, examples: Inputs
) -> Transcript[ScoreRow]:
    """It is kept apart from that of random queries, which nobody may have picked."""
    if isinstance(suspect, SavedScores):
        return suspect.transcript
    chosen = Path(options.answers, _SUBFOLDER) if options.answers else None
    asking = Asking(options.queries, chosen, history.folder, options.progress, _SUBFOLDER)
    return asking.for_scores(suspect, answering(suspect, options.model, examples), examples)


class _Reader:
    """Scores ever more of one suspect's answers, and runs each model once on each input."""

    def __init__(self, module: torch.nn.Module, models: Sequence[RecordedModel]) -> None:
        self._module, self._models = module, list(models)
        self._passes: dict[str, Pass] = {}
        self.method = "scores"

    def classifier(self, model: RecordedModel, inputs: Inputs) -> Classifier:
        classifier = Classifier(Surrogate(self._module, model.weights, model.marking), inputs)
        if (offset := model.marking.inherited_offset) is None:
            return classifier
        shape = model.lazy.shapes[classifier.head] if classifier.head == offset.tensor else (0, 0)
        if max(offset.classes) >= shape[0] or offset.whole_directions().shape[2] != shape[1]:
            raise CannotCheck(
                "The model given does not end in the layer that has the offset for students. Give "
                "the architecture that was fingerprinted as --model."
            )
        return classifier

    def _run(self, model: RecordedModel, inputs: Inputs) -> Pass:
        before = self._passes.get(model.marking.id)
        done = len(before.logits) if before else 0
        if before and done == count_of(inputs):
            return before
        new = self.classifier(model, inputs).run(rows_of(inputs, slice(done, None)))
        if before:
            logits = torch.cat([before.logits, new.logits])
            new = Pass(logits, torch.cat([before.features, new.features]))
        self._passes[model.marking.id] = new
        return new

    def obstacle(self, model: RecordedModel, inputs: Inputs, answers: Answers) -> str | None:
        """Why these first answers cannot be a student's, if there is a reason."""
        ours = self._run(model, inputs).logits
        theirs = self._logits_or_labels(answers, ours)
        if theirs.ndim == 1 or theirs.shape == ours.shape:
            return None
        return (
            f"Whether it is a student of a copy. It gives {theirs.shape[1]} numbers for an input, "
            f"and the model has {ours.shape[1]} classes."
        )

    def scores(self, inputs: Inputs, answers: Answers) -> Iterator[Score]:
        simple = SimpleFunctions(inputs).of(inputs)
        for place, model in enumerate(self._models):
            if not (model.secrets and (offset := model.marking.inherited_offset)):
                continue
            unmarked = self._run(model, inputs)
            theirs = self._logits_or_labels(answers, unmarked.logits)
            for temperature in _TEMPERATURES if self.method == "scores" else _TEMPERATURES[:1]:
                direction = direction_of(theirs, unmarked, simple, offset, temperature)
                found = _z_scores(direction, model)
                explained = dict.fromkeys(found, 0.0)
                stands_out = max(map(abs, found.values())) > WORTH_CHECKING
                # A later model holds an image of each uploader's offset, and so do its students.
                for later in self._models[place + 1 :] if stands_out else ():
                    if later.marking.sha256 != model.marking.sha256:
                        logits = self._run(later, inputs).logits
                        move = direction_of(logits, unmarked, simple, offset, temperature)
                        likeness = IMAGE_FACTOR * abs(float(move @ direction))
                        for name, z in _z_scores(move, model).items():
                            explained[name] = max(explained[name], likeness * abs(z))
                yield from (Score(n, model.marking.id, z, explained[n]) for n, z in found.items())

    def _logits_or_labels(self, answers: Answers, ours: Tensor) -> Tensor:
        form = form_of(answers, ours)
        if form.link == "label":
            self.method = "labels"
            return form.labels(answers)
        values, weights = form.values(answers)
        if values.shape != ours.shape:
            return class_scores(values)
        # A class that is left out or rounded to 0 gets the model's logit, which shows nothing.
        shift = ((values - ours) * weights).sum(1, True) / weights.sum(1, True).clamp_min(1e-30)
        lowest = values.masked_fill(weights == 0, torch.inf).amin(1, True)
        return values.where(weights > 0, (ours + shift).minimum(lowest))


def _z_scores(direction: Tensor, model: RecordedModel) -> dict[str, float]:
    correlation = Correlation(model.marking, model.secrets)
    correlation.add(NOISE_NAME, 0, direction[None])
    return correlation.z_scores()
