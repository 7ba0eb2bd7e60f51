"""The model in dispute, with what the checker gave for reading or asking it."""

from dataclasses import replace
from pathlib import Path

from fedseal.fingerprints.history import History
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.queries.inquiry import Direction
from fedseal.fingerprints.queries.opening import QueryOptions
from fedseal.fingerprints.result import Trace
from fedseal.fingerprints.tracing import trace_history
from fedseal.models.build import BUILT_IN
from fedseal.models.weights import Weights
from fedseal.parcels.bits import Odds, odds_from_answers, odds_from_weights
from fedseal.parcels.blocks import Noises
from fedseal.suspects.hub.address import is_on_hub
from fedseal.suspects.opening import Source, open_base, open_suspect
from fedseal.verification.examination import Examination


class Subject:
    """A suspect that is opened once for all claims. No claim chooses what is run or reached."""

    def __init__(self, source: Source, options: QueryOptions) -> None:
        self.base = None if options.base is None else open_base(options.base, options.timeout)
        # A base on the Hub keeps its commit when it is opened again.
        self.options = (
            replace(options, base=self.base.name)
            if self.base and is_on_hub(options.base)
            else options
        )
        self.suspect = open_suspect(source, options.timeout, self.base)
        self._directions: dict[str, Weights] = {}
        """For the marking of each parcel, what the suspect's answers last said about it."""

    def model(self, claimed: str | None) -> str | None:
        """The architecture for a claim that names one, when the checker gave none."""
        return claimed if self.options.model is None and claimed in BUILT_IN else None

    def examination(self, reference: Source | None, claimed_model: str | None) -> Examination:
        model = self.model(claimed_model) or self.options.model
        own_copy = None if reference is None else open_base(reference)
        given = str(model) if isinstance(model, Path) else model
        return Examination(self.suspect, own_copy, given, self.base)

    def trace(self, history: History, claimed_model: str | None) -> Trace:
        """Runs the test of `fedseal.trace`. Weights that were opened are not read again."""
        model = self.model(claimed_model) or self.options.model
        options = replace(self.options, model=model, on_direction=self._keep_direction)
        return trace_history(self.suspect, history, options)

    def bits(self, history: History, recipient: str, request: bytes, method: str) -> Odds:
        """Reads a request's bits on the history's one model, after a trace by this method."""
        (model,) = history.models
        noises = Noises(model.marking, model.secrets[recipient], request)
        if method == "weights":
            return odds_from_weights(self.suspect, history, noises)
        return odds_from_answers(self._directions.get(model.marking.id, {}), noises)

    def _keep_direction(self, marking: Marking, direction: Direction) -> None:
        if marking.parcel:
            self._directions[marking.id] = {name: own.clone() for name, own in direction.items()}
