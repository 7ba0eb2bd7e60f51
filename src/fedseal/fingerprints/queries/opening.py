"""From what the user gave to the inquiry that fits it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.answer_kinds import (
    SCORES,
    TEXTS,
    ScoreRow,
    ask_for_scores,
    input_shapes,
)
from fedseal.fingerprints.queries.architecture import Architecture, classes_in
from fedseal.fingerprints.queries.example_files import read_examples
from fedseal.fingerprints.queries.inputs import as_batch, rows_of, token_examples
from fedseal.fingerprints.queries.inquiry import Inquiry, Progress
from fedseal.fingerprints.queries.origin import Origin
from fedseal.fingerprints.queries.saving import Places
from fedseal.fingerprints.queries.score_inquiry import ScoreInquiry
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.text_inquiry import PromptInquiry, TextInquiry
from fedseal.fingerprints.queries.transcript import Respondent, Transcript, open_transcript
from fedseal.fingerprints.residuals import Unmarked
from fedseal.models.calls import Inputs, tensors_in
from fedseal.suspects.answers import first_input
from fedseal.suspects.building import Model
from fedseal.suspects.connection import Connection
from fedseal.suspects.functions import imported
from fedseal.suspects.opening import Source, open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.text import TextFunction, Writer
from fedseal.suspects.text_endpoint import TextEndpoint, is_text_url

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
    return bool(name) and (
        _is_text_file(name) or is_text_url(name) or SCORES.are_saved_in(Path(name))
    )


def open_inquiry(
    suspect: Source, candidate: Unmarked, options: QueryOptions, keeper: Path | None = None
) -> tuple[Inquiry, Architecture]:
    """`candidate` is any of the unmarked models. Answers are saved under `keeper` by default."""
    name, given, cap = _name_of(suspect), options.examples, options.queries and int(options.queries)
    given = read_examples(Path(given)) if isinstance(given, str | os.PathLike) else given
    prompts = (
        given if isinstance(given, list | tuple) and given and isinstance(given[0], str) else None
    )
    examples = None if given is None or prompts else as_batch(given)
    saved = Transcript(SCORES, Path(name)) if name and SCORES.are_saved_in(Path(name)) else None
    examples = saved.exchanges[0].inputs if saved is not None else examples
    weights, shape = candidate.weights, _shape_of(examples)
    architecture = Architecture(options.model, options.base, weights, shape)
    surrogate = Surrogate(architecture.module, weights, candidate.marking)
    if _is_text_file(name):
        text = Transcript(TEXTS, Path(name))
        return TextInquiry(text, cap, architecture, surrogate), architecture
    is_function = not (isinstance(suspect, nn.Module | Suspect) or os.path.lexists(name)) and (
        callable(suspect) or (name and not re.match("https?://", name, re.IGNORECASE))
    )
    if is_text_url(name) or (is_function and architecture.writes_text and examples is None):
        inquiry = _prompt_inquiry(suspect, prompts, architecture, surrogate, options, keeper)
        return inquiry, architecture
    if examples is None:
        if not architecture.reads_text:
            raise CannotCheck(
                "Tracing by answers needs the form of the inputs. Give a batch as --examples."
            )
        examples = token_examples(architecture.tokenizer())
    surrogate.run(rows_of(examples, slice(1)))  # if this fails, no query has been paid for
    transcript = _score_transcript(suspect, examples, options, keeper) if saved is None else saved
    surrogate = architecture.variants(surrogate)[0]
    return ScoreInquiry(transcript, examples, surrogate, cap), architecture


def _score_transcript(
    source: Source, examples: Inputs, options: QueryOptions, keeper: Path | None
) -> Transcript[ScoreRow]:
    suspect = open_suspect(source, options.timeout, options.base)
    ask = suspect.answers
    if not suspect.can_be_queried:
        classes = classes_in(suspect.require_weights())
        ask = suspect.runnable(options.model, _shape_of(examples), classes)[0].answers
    if suspect.weights is not None:  # asking a file again costs nothing
        keeper = None
    origin = Origin.of(suspect.name)
    if options.answers and suspect.sha256:  # a file may be moved, or replaced under its name
        origin = replace(origin, sha256=suspect.sha256)
    respondent = Respondent(
        origin,
        partial(ask_for_scores, ask),
        lambda saved: input_shapes(saved.inputs) == input_shapes(examples),
    )
    # A function has no name, and different copies often give discrete inputs the same labels.
    is_named = bool(_name_of(source)) or any(t.is_floating_point() for t in tensors_in(examples))
    places = Places(_chosen_path(options), keeper, suspect.name, is_named)
    return open_transcript(SCORES, respondent, places, options.queries, options.progress)


def _prompt_inquiry(
    suspect: Any,
    prompts: Sequence[str] | None,
    architecture: Architecture,
    surrogate: Surrogate,
    options: QueryOptions,
    keeper: Path | None,
) -> Inquiry:
    if not architecture.writes_text:
        raise CannotCheck(
            "The URL names no model, so it is taken for a language model's API, and --model is not "
            "a language model. Write an Open Inference URL as .../v2/models/NAME."
        )
    name, seed, cap = (
        _name_of(suspect),
        surrogate.marking.id,
        options.queries and int(options.queries),
    )
    is_chat = bool(architecture.tokenizer().chat_template)
    write: Writer
    if is_text_url(name):
        connection = Connection(name, options.timeout)
        write = endpoint = TextEndpoint(connection, is_chat, options.served_model)
        origin = Origin.of(endpoint.address, {"model": endpoint.model}, seed)
        name = f"{connection.name} {options.served_model}"
    else:
        write = TextFunction(imported(name) if name else suspect)
        origin = Origin.of(name or "the function", seed=seed)
    respondent = Respondent(
        origin, lambda sent: list(map(write, sent)), lambda saved: isinstance(saved.prompt, str)
    )
    places = Places(_chosen_path(options), keeper, name, is_named=bool(name))
    transcript = open_transcript(TEXTS, respondent, places, cap, options.progress)
    return PromptInquiry(transcript, prompts, cap, architecture, surrogate)


def _chosen_path(options: QueryOptions) -> Path | None:
    return Path(options.answers) if options.answers else None


def _name_of(suspect: Source) -> str:
    return os.fspath(suspect) if isinstance(suspect, str | os.PathLike) else ""


def _is_text_file(name: str) -> bool:
    return name.lower().endswith(".jsonl") and not is_text_url(name)


def _shape_of(examples: Inputs) -> tuple[int, ...] | None:
    return None if examples is None else tuple(first_input(examples).shape[1:])
