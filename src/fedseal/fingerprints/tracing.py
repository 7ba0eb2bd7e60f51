"""`trace`: whose copy a suspect was made from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from fedseal.default_device import ignores_default_device
from fedseal.errors import CannotCheck, as_cannot_check
from fedseal.fingerprints.by_answers import trace_answers
from fedseal.fingerprints.by_keys import trace_keys
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.history import History, history_of
from fedseal.fingerprints.hub.by_repository import Downloads, is_small, trace_repository
from fedseal.fingerprints.queries import QueryOptions
from fedseal.fingerprints.result import Trace
from fedseal.formats.matching import OtherArchitecture
from fedseal.progress import reporting
from fedseal.registry.registry import Registry, load_registry
from fedseal.storage import File
from fedseal.suspects.hub.address import is_on_hub
from fedseal.suspects.hub.repository import open_repository
from fedseal.suspects.opening import Source, open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.verification.verifying import examine_suspect


@ignores_default_device
def trace(
    suspect: Source,
    keys: File,
    base: Source | None = None,
    model: str | nn.Module | None = None,
    examples: Any = None,
    queries: int | None = None,
    *,
    registry: File | Registry | None = None,
    reference: Source | None = None,
    timeout: float = 30,
    answers: File | None = None,
    served_model: str | None = None,
    no_uploads: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> Trace:
    """Names the recipients whose copies a suspect was made from.

    Args:
        suspect: A file, folder or URL, `hf://ORG/NAME[@REVISION][/FILE]`, a state dict, a module,
            or a function that answers. A large model on the Hub is screened by a few ranges.
        keys: A `Fingerprinter`'s folder, or a run that has one. A folder without fingerprints is
            searched for RobWE clients' keys.
        base: The public model that training began from. It is needed where an adapter was merged
            into it, and helps against a thief who cleaned its copy with it.
        model: The architecture, for a suspect that is traced by its answers.
        examples: A few inputs, which give the queries their form, or a list of prompts. If
            copies were issued with examples, these are sent as they are, to find a student.
        queries: The most inputs or prompts to send.
        registry: A registry that must commit to the keeper or the keys.
        reference: Your own copy of the model, to undo disguises when clients' keys are searched.
        timeout: The seconds to wait for each of an endpoint's answers.
        answers: Where the suspect's answers are saved, or were saved by an earlier trace.
        served_model: Which of an OpenAI-compatible server's models to ask.
        no_uploads: Says that the last copies were never sent back. Without it, a trained mean of
            most of them names nobody, because it may be the server's own.
        progress: Called with a stage, how much of it is done, and its total.

    Returns:
        Who is named, and how surely. It is true if somebody is named.

    Raises:
        CannotCheck: The suspect is damaged, does not answer or is another architecture, or the
            keeper's folder has lost what the test needs.
    """
    with as_cannot_check(), reporting(progress):
        registered = None if registry is None else load_registry(registry)
        found_folder = find_keeper(keys)
        if found_folder is None:
            examination = examine_suspect(suspect, reference, model, timeout, base)
            found = trace_keys(examination, keys, registered)
            return _with_addresses(found, examination.suspect, examination.base)
        keeper = KeeperFolder(found_folder)
        if registered and keeper.public_key not in registered.members.keepers:
            raise CannotCheck(f"The registry does not commit to the fingerprints in {keeper.path}.")
        options = QueryOptions(
            model, base, examples, queries, answers, served_model, timeout, progress
        )
        history = history_of(keeper, no_uploads)
        if is_on_hub(suspect):
            return _trace_on_hub(str(suspect), history, options)
        return trace_history(suspect, history, options)


def _trace_on_hub(name: str, history: History, options: QueryOptions) -> Trace:
    """A base or an architecture asks for tests that need the whole model, if nobody is named."""
    repository = open_repository(name, options.timeout)
    asks_for_more = any(one is not None for one in (options.base, options.model, options.examples))
    downloads = Downloads(
        lambda suspect: trace_history(suspect, history, options),
        has_base=options.base is not None,
        is_thorough=asks_for_more or is_small(repository, repository.weight_files()),
    )
    return trace_repository(repository, history, downloads)


def _with_addresses(found: Trace, suspect: Suspect, base: Suspect | None) -> Trace:
    own, public = (one.name if one and is_on_hub(one.name) else None for one in (suspect, base))
    return replace(found, suspect=own, base=public)


def trace_history(suspect: Source, history: History, options: QueryOptions) -> Trace:
    """The one test of fingerprints, which `trace`, `claim` and `judge` all run."""
    opened = open_suspect(suspect, options.timeout, options.base)
    try:
        if opened.weights is None:
            found = trace_answers(opened, history, options)
        else:
            found = _by_weights_then_queries(opened, history, options)
    except CannotCheck as error:
        raise CannotCheck(" ".join([str(error), *history.damage[:1]])) from None
    if history.damage and not found:
        raise CannotCheck(f"No fingerprint on record shows. {history.damage[0]}")
    found = _with_addresses(found, opened, opened.base)
    return replace(found, unchecked=(*found.unchecked, *history.damage, *history.dropped))


def _by_weights_then_queries(suspect: Suspect, history: History, options: QueryOptions) -> Trace:
    """Tries the weights. If nobody is named, queries the model, which defeats any disguise."""
    if options.model is None and options.examples is None:
        return trace_weights(suspect, history)
    try:
        read = trace_weights(suspect, history)
    except CannotCheck as unread:
        try:
            return trace_answers(suspect, history, options)
        except CannotCheck as unasked:
            cause = _why_unasked(unasked, history)
            raise CannotCheck(f"{unread} Nor could it be queried: {cause}") from None
    if read or read.undecided:
        return read
    try:
        # The weights were a first chance to name somebody, so the queries count double.
        return trace_answers(suspect, history, options, methods=2)
    except CannotCheck as unasked:
        cause = f"It could not be queried: {_why_unasked(unasked, history)}"
        return replace(read, unchecked=(*read.unchecked, cause))


def _why_unasked(error: CannotCheck, history: History) -> str:
    has_offset = any(model.marking.inherited_offset for model in history.issued)
    if not (has_offset and isinstance(error, OtherArchitecture)):
        return str(error)
    return (
        "It must fit --model, and that must be your own architecture. If it is a student, give it "
        "as file.py:function, an ONNX file or an endpoint."
    )
