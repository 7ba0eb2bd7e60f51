"""Tracing by answers: natural examples find a student, and random queries find the copy itself."""

from dataclasses import replace

from fedseal.errors import CannotCheck
from fedseal.fingerprints.history import History
from fedseal.fingerprints.queries import QueryOptions, trace_queries
from fedseal.fingerprints.queries.opening import prompts_or_batch
from fedseal.fingerprints.result import Trace
from fedseal.fingerprints.students.by_examples import trace_examples
from fedseal.suspects.batches import count_of
from fedseal.suspects.kinds import SavedScores, SavedText, TextServer
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.transcripts.answer_kinds import stacked

_FEWEST_EXAMPLES = 200
_FEWEST_RANDOM, _ENOUGH_FOR_A_COPY = 32, 250


def trace_answers(
    suspect: Suspect, history: History, options: QueryOptions, methods: int = 1
) -> Trace:
    """`methods` counts the ways in which the suspect was tested, with its answers as one."""
    has_offset = any(model.marking.inherited_offset for model in history.issued)
    if not has_offset or isinstance(suspect, SavedText | TextServer):
        return trace_queries(suspect, history, options, methods)
    if isinstance(suspect, SavedScores):
        examples = stacked(suspect.transcript.exchanges[: options.queries])[0]
    else:
        examples = prompts_or_batch(options.examples)[1]
    if examples is None or min(count_of(examples), options.queries or 1 << 62) < _FEWEST_EXAMPLES:
        found = trace_queries(suspect, history, options, methods)
        cause = (
            f"Whether it is a student of a copy. That needs {_FEWEST_EXAMPLES} natural inputs or "
            "more as --examples, and as many queries. Thousands are better."
        )
        return found if found else replace(found, unchecked=(*found.unchecked, cause))
    natural, spent = trace_examples(suspect, history, options, examples, methods + 1)
    if natural.undecided or (natural and isinstance(suspect, SavedScores)):
        return natural
    left = None if options.queries is None else options.queries - spent
    if natural:  # only random queries, which nobody picked, can make the result conclusive
        left = _ENOUGH_FOR_A_COPY if left is None else min(left, _ENOUGH_FOR_A_COPY)
    if left is not None and left < _FEWEST_RANDOM:
        cause = "Random queries, which show a tuned copy best. The examples used up --queries."
        return natural if natural else replace(natural, unchecked=(*natural.unchecked, cause))
    try:
        random = trace_queries(suspect, history, replace(options, queries=left), methods + 1)
    except CannotCheck as error:
        if not natural.scores:
            raise
        return replace(natural, unchecked=(*natural.unchecked, f"Random queries: {error}"))
    return _better(natural, random)


def _better(natural: Trace, random: Trace) -> Trace:
    if random.undecided or (random and len(random.leaks) >= len(natural.leaks)):
        return random
    if natural:
        return natural
    nearer = max(natural, random, key=lambda found: max(found.scores.values(), default=0.0))
    return replace(
        nearer,
        notes=tuple(dict.fromkeys([*natural.notes, *random.notes])),
        unchecked=tuple(dict.fromkeys([*natural.unchecked, *random.unchecked])),
    )
