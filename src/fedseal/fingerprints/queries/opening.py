"""From what the user gave to the inquiry that fits it."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.evidence.suspects import Source, Suspect, open_suspect
from fedseal.evidence.suspects.answers import first_input
from fedseal.evidence.suspects.building import Model
from fedseal.evidence.suspects.connection import Connection
from fedseal.evidence.suspects.functions import imported
from fedseal.evidence.suspects.text import TextFunction, Writer, read_completions
from fedseal.evidence.suspects.text_endpoint import TextEndpoint, is_text_url
from fedseal.fingerprints.queries.architecture import Architecture, classes_in
from fedseal.fingerprints.queries.evidence import Candidate
from fedseal.fingerprints.queries.example_files import read_examples
from fedseal.fingerprints.queries.inputs import as_batch, rows_of, token_examples
from fedseal.fingerprints.queries.inquiry import Inquiry, Progress
from fedseal.fingerprints.queries.saving import Places
from fedseal.fingerprints.queries.score_inquiry import ScoreInquiry
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.text_inquiry import (
    DEFAULT_PROMPTS,
    Conversation,
    PromptInquiry,
    TextInquiry,
)
from fedseal.fingerprints.queries.tokens import random_prompts
from fedseal.fingerprints.queries.transcript import Transcript, is_transcript
from fedseal.models.calls import Inputs, tensors_in

log = logging.getLogger("fedseal")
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

    def __post_init__(self) -> None:
        cap = self.queries
        if cap is not None and not (hasattr(cap, "__index__") and 8 <= cap <= MAX_QUERIES):
            raise CannotCheck(f"queries is {cap!r}. Give a whole number from 8 to {MAX_QUERIES}.")


def is_only_answers(suspect: Source) -> bool:
    """Whether this is a source that `open_suspect` does not read: text, or saved answers."""
    name = _name_of(suspect)
    return bool(name) and (_is_text_file(name) or is_text_url(name) or is_transcript(Path(name)))


def open_inquiry(
    suspect: Source, candidate: Candidate, options: QueryOptions, keeper: Path | None = None
) -> tuple[Inquiry, Architecture]:
    """`candidate` is any of the unmarked models. Answers are saved under `keeper` by default."""
    name, given, cap = _name_of(suspect), options.examples, options.queries and int(options.queries)
    given = read_examples(Path(given)) if isinstance(given, str | os.PathLike) else given
    prompts = (
        given if isinstance(given, list | tuple) and given and isinstance(given[0], str) else None
    )
    examples = None if given is None or prompts else as_batch(given)
    saved = Transcript(None, Path(name)) if name and is_transcript(Path(name)) else None
    examples = saved.rows(slice(1))[0] if saved is not None else examples
    weights, shape = candidate.weights(), _shape_of(examples)
    architecture = Architecture(options.model, options.base, weights, shape)
    surrogate = Surrogate(architecture.module, weights, candidate.marking)
    places = Places(Path(options.answers) if options.answers else None, keeper)
    if _is_text_file(name):
        return TextInquiry(
            read_completions(Path(name))[:cap], architecture, surrogate
        ), architecture
    is_function = not (isinstance(suspect, nn.Module | Suspect) or os.path.lexists(name)) and (
        callable(suspect) or (name and not re.match("https?://", name, re.IGNORECASE))
    )
    if is_text_url(name) or (is_function and architecture.writes_text and examples is None):
        inquiry = _prompt_inquiry(suspect, prompts, architecture, surrogate, options, places)
        return inquiry, architecture
    if examples is None:
        if not architecture.reads_text:
            raise CannotCheck(
                "Tracing by answers needs the form of the inputs. Give a batch as --examples."
            )
        examples = token_examples(architecture.tokenizer())
    surrogate.run(rows_of(examples, slice(1)))  # if this fails, no query has been paid for
    transcript = _transcript(suspect, examples, options, places) if saved is None else saved
    return ScoreInquiry(
        transcript, examples, architecture.variants(surrogate)[0], cap
    ), architecture


def _transcript(
    source: Source, examples: Inputs, options: QueryOptions, places: Places
) -> Transcript:
    suspect = open_suspect(source, options.timeout, options.base)
    ask = suspect.answers
    if not suspect.can_be_queried:
        classes = classes_in(suspect.require_weights())
        ask = suspect.runnable(options.model, _shape_of(examples), classes)[0].answers
    if suspect.weights is not None:  # asking a file again costs nothing
        places = Places(places.chosen)
    # A function has no name, and different copies often give discrete inputs the same labels.
    is_known = _name_of(source) or any(t.is_floating_point() for t in tensors_in(examples))
    if stopped := places.stopped(suspect.name, "") if is_known else places.chosen:
        transcript = Transcript(ask, stopped, options.progress)
        if transcript.is_of_this_suspect(examples, options.queries):
            if len(transcript):
                log.info("Going on from the %d answers saved in %s.", len(transcript), stopped)
            return transcript
        if places.chosen:
            raise CannotCheck(
                f"The suspect no longer answers as it did in {stopped}. Give a new path as "
                "--answers, or trace the saved answers themselves."
            )
        return Transcript(ask, places.new(suspect.name, ""), options.progress, transcript.repeated)
    return Transcript(ask, places.new(suspect.name, ""), options.progress)


def _prompt_inquiry(
    suspect: Any,
    given: Any,
    architecture: Architecture,
    surrogate: Surrogate,
    options: QueryOptions,
    places: Places,
) -> Inquiry:
    if not architecture.writes_text:
        raise CannotCheck(
            "The URL names no model, so it is taken for a language model's API, and --model is not "
            "a language model. Write an Open Inference URL as .../v2/models/NAME."
        )
    if places.chosen and not _is_text_file(str(places.chosen)):
        raise CannotCheck(f"Text is saved as JSON lines, so end {places.chosen} in .jsonl.")
    tokenizer, name = architecture.tokenizer(), _name_of(suspect)
    writer: Writer
    if is_text_url(name):
        connection = Connection(name, options.timeout)
        writer = TextEndpoint(connection, bool(tokenizer.chat_template), options.served_model)
        name = f"{connection.name} {options.served_model}"
        stopped = places.stopped(name, ".jsonl")
    else:  # sampled text cannot show that it is the same function as before
        writer, stopped = TextFunction(imported(name) if name else suspect), places.chosen
    saved = read_completions(stopped) if stopped and stopped.exists() else []
    if saved:
        log.info("Going on from the %d replies saved in %s.", len(saved), stopped)
    prompts: Iterator[str] = (
        iter(given) if given else random_prompts(tokenizer, surrogate.marking.id)
    )
    path = stopped or places.new(name, ".jsonl")
    cap = min(options.queries or DEFAULT_PROMPTS, len(given) if given else MAX_QUERIES)
    conversation = Conversation(writer, prompts, saved, path, options.progress)
    inquiry = PromptInquiry(conversation, int(cap), architecture, surrogate)
    inquiry.answers_supplied_by_user = bool(given)
    return inquiry


def _name_of(suspect: Source) -> str:
    return os.fspath(suspect) if isinstance(suspect, str | os.PathLike) else ""


def _is_text_file(name: str) -> bool:
    return name.lower().endswith(".jsonl") and not is_text_url(name)


def _shape_of(examples: Inputs) -> tuple[int, ...] | None:
    return None if examples is None else tuple(first_input(examples).shape[1:])
