"""The model in dispute, with what the checker gave for reading or asking it."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from fedseal.errors import CannotCheck
from fedseal.fingerprints.history import History
from fedseal.fingerprints.queries.opening import QueryOptions, is_only_answers
from fedseal.fingerprints.result import Trace
from fedseal.fingerprints.tracing import trace_history
from fedseal.formats.stored_model import StoredModel
from fedseal.models.build import BUILT_IN
from fedseal.suspects.connection import Connection
from fedseal.suspects.functions import Function
from fedseal.suspects.opening import Source, open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.text_endpoint import is_text_url
from fedseal.verification.examination import Examination


class Subject:
    """A suspect that is opened once for all claims. No claim chooses what is run or reached."""

    def __init__(self, source: Source, options: QueryOptions) -> None:
        self.source, self.options = source, options
        self.base = None if options.base is None else open_suspect(options.base)
        self._is_only_answers = is_only_answers(source)
        try:
            self.suspect = open_suspect(source, options.timeout, self.base)
        except CannotCheck:
            if not self._is_only_answers:
                raise
            self.suspect = _named(str(source), options.timeout)

    def model(self, claimed: str | None) -> str | None:
        """The architecture for a claim that names one, when the checker gave none."""
        return claimed if self.options.model is None and claimed in BUILT_IN else None

    def examination(self, reference: Source | None, claimed_model: str | None) -> Examination:
        model = self.model(claimed_model) or self.options.model
        own_copy = None if reference is None else open_suspect(reference)
        given = str(model) if isinstance(model, Path) else model
        return Examination(self.suspect, own_copy, given, self.base)

    def trace(self, history: History, claimed_model: str | None) -> Trace:
        """Runs the test of `fedseal.trace`. Weights that were opened are not read again."""
        model = self.model(claimed_model) or self.options.model
        has_weights = not self._is_only_answers and self.suspect.weights is not None
        options = replace(self.options, model=model)
        return trace_history(self.suspect if has_weights else self.source, history, options)


def _named(source: str, timeout: float) -> Suspect:
    """Text or saved answers, which have a name and perhaps a hash, and no weights."""
    if is_text_url(source):
        return Suspect(Connection(source, timeout).name, queryable=Function(_refuse_images))
    path = Path(source)
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    return Suspect(source, StoredModel({}, files), Function(_refuse_images))


def _refuse_images(_: object) -> NoReturn:
    raise CannotCheck("Text and saved answers can show a fingerprint, and no key's mark.")
