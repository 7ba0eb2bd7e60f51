"""Choosing the inquiry that fits a suspect."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.architecture import Architecture, classes_in
from fedseal.fingerprints.queries.example_files import read_examples
from fedseal.fingerprints.queries.inputs import as_batch, token_examples
from fedseal.fingerprints.queries.inquiry import Inquiry, OnDirection
from fedseal.fingerprints.queries.score_inquiry import ScoreInquiry
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.text_inquiry import PromptInquiry, TextInquiry
from fedseal.fingerprints.queries.tokens import prompt_form
from fedseal.fingerprints.residuals import Unmarked
from fedseal.models.calls import Inputs
from fedseal.suspects.answers import Queryable
from fedseal.suspects.asking import Asking
from fedseal.suspects.batches import first_input, rows_of
from fedseal.suspects.building import Model
from fedseal.suspects.kinds import FunctionSuspect, SavedScores, SavedText, TextServer
from fedseal.suspects.opening import Source
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.transcripts.transcript import (
    Progress,
)

MAX_QUERIES = 1_000_000


@dataclass(frozen=True)
class QueryOptions:
    """The arguments of `trace` that concern queries."""

    model: Model | None = None
    base: Source | None = None
    examples: Any = None
    queries: int | None = None
    answers: str | os.PathLike[str] | None = None
    served_model: str | None = None
    timeout: float = 30
    progress: Progress | None = None
    on_direction: OnDirection | None = None
    """Is shown each direction that is set against the noise."""

    def __post_init__(self) -> None:
        cap = self.queries
        if cap is not None and not (hasattr(cap, "__index__") and 8 <= cap <= MAX_QUERIES):
            raise CannotCheck(f"queries is {cap!r}. Give a whole number from 8 to {MAX_QUERIES}.")


def open_inquiry(
    suspect: Suspect, candidate: Unmarked, options: QueryOptions, keeper: Path | None = None
) -> tuple[Inquiry, Architecture]:
    """`candidate` is any of the unmarked models. Answers are saved under `keeper` by default."""
    cap = options.queries and int(options.queries)
    asking = Asking(
        cap, Path(options.answers) if options.answers else None, keeper, options.progress
    )
    prompts, examples = prompts_or_batch(options.examples)
    if isinstance(suspect, SavedScores):
        examples = suspect.transcript.exchanges[0].inputs
    takes_prompts = isinstance(suspect, FunctionSuspect) and examples is None
    for_text = takes_prompts or isinstance(suspect, SavedText | TextServer)
    architecture = Architecture(
        options.model, options.base, candidate.weights, _shape_of(examples), for_text
    )
    surrogate = Surrogate(architecture.module, candidate.weights, candidate.marking)
    if isinstance(suspect, SavedText):
        return TextInquiry(suspect.transcript, cap, architecture, surrogate), architecture
    if isinstance(suspect, TextServer) and not architecture.writes_text:
        raise CannotCheck(
            "The URL names no model, so it is taken for a language model's API, and --model is not "
            "a language model. Write an Open Inference URL as .../v2/models/NAME."
        )
    if for_text and architecture.writes_text and isinstance(suspect, TextServer | FunctionSuspect):
        form = prompt_form(architecture.tokenizer(), architecture.longest_text)
        replies = asking.for_text(suspect, form, options.served_model, candidate.marking.id)
        return PromptInquiry(replies, prompts, cap, architecture, surrogate), architecture
    if examples is None:
        if not architecture.reads_text:
            raise CannotCheck(
                "Tracing by answers needs the form of the inputs. Give a batch as --examples."
            )
        examples = token_examples(architecture.tokenizer())
    surrogate.run(rows_of(examples, slice(1)))  # if this fails, no query has been paid for
    if isinstance(suspect, SavedScores):
        scores = suspect.transcript
    else:
        scores = asking.for_scores(suspect, answering(suspect, options.model, examples), examples)
    return ScoreInquiry(scores, examples, architecture.variants(surrogate)[0], cap), architecture


def prompts_or_batch(given: Any) -> tuple[Sequence[str] | None, Inputs | None]:
    if isinstance(given, str | os.PathLike):
        given = read_examples(Path(given))
    if isinstance(given, list | tuple) and given and isinstance(given[0], str):
        return given, None
    return None, None if given is None else as_batch(given)


def answering(suspect: Suspect, model: Model | None, examples: Inputs) -> Queryable:
    """The suspect itself, or its weights in the architecture."""
    if suspect.queryable:
        return suspect.queryable
    return suspect.runnable(model, _shape_of(examples), classes_in(suspect.require_weights()))[0]


def _shape_of(examples: Inputs) -> tuple[int, ...] | None:
    return None if examples is None else tuple(first_input(examples).shape[1:])
