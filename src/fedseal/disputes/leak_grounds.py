"""The grounds of a claim that a suspect was made from copies that named recipients were sent."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedseal.disputes.answers import Question
from fedseal.disputes.excerpts import open_excerpt, require_blocks
from fedseal.disputes.grounds import SHA256, Case, Grounds, Outcome
from fedseal.disputes.parcel_grounds import ParcelEvidence
from fedseal.disputes.parcel_verdict import ParcelVerdict, Result
from fedseal.disputes.samples import EXTENTS, WHOLE_MODELS, sampling_of
from fedseal.errors import CannotCheck
from fedseal.fingerprints.by_weights import trace_weights
from fedseal.fingerprints.correlation import chance_of
from fedseal.fingerprints.history import History, RecordedModel
from fedseal.fingerprints.inherited import InheritedOffset
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import commitment
from fedseal.fingerprints.result import SUPPLIED_NOTE, Leak, Trace
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.parcels.documents import SignedRequest
from fedseal.records import Bytes32, Record
from fedseal.registry.registry import Registry
from fedseal.statistics import CONCLUSIVE, THRESHOLD, corrected, doubt, explained_by_base
from fedseal.suspects.suspect import Suspect
from fedseal.verification.deciding import cautions
from fedseal.wording import stated_p_value

MAX_RECIPIENTS = 100
_COMPLETE_RECORD = (
    "If a recipient sent a trained copy back, later models hold a part of its fingerprint. The "
    "test allows for the models in the claim, and relies on the claimant to have attached them all."
)
_IN_THE_BASE = (
    "It lies in the base under the adapter. So that base came from the copy, and this says nothing "
    "about who made the adapter."
)
_RESEARCH = "the secret is a research one, which anyone can derive"
_PICKED = "its answers or prompts were supplied, and could have been picked to suit"
_OTHER_MODELS = "it needs other models than the one that seeded the offset, which could be shaped"
_FAINT_BITS = f"the secret bits in it match only with a p-value above {CONCLUSIVE:g}"
_UNPROVED = "the keeper could have put it there"
_SAMPLED = (
    "The weights were tested on a sample. It follows from the accused recipient's secret and the "
    "model's hash, so the claimant could not choose it, and each piece was checked against that "
    "hash."
)
_NEEDS_WEIGHTS = (
    "The claim holds only a sample of the unmarked model, so it is tested on a suspect's weights. "
    "For a suspect that can only be queried, ask for a claim that was made by querying it."
)
Round = Annotated[int, Field(ge=0, lt=1 << 32)]


class MarkedModel(Record):
    """An attached model, and how its copies were marked."""

    model: str = Field(pattern=SHA256)
    scales: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(min_length=1)
    ties: dict[str, str]
    relative: tuple[str, ...] | None = None
    parcel: int | None = Field(default=None, ge=1, lt=1 << 32)
    inherited: str | None = Field(default=None, pattern=SHA256)
    """The hash of the offset that students inherit."""

    @classmethod
    def of(cls, marking: Marking, **fields: object) -> Self:
        marked = {"model": marking.sha256, "scales": marking.scales, "ties": marking.ties}
        optional = {"relative": sorted(marking.relative), "parcel": marking.parcel or None}
        return cls.model_validate(marked | optional | {"inherited": marking.inherited} | fields)

    @property
    def marking(self) -> Marking:
        relative = frozenset(self.relative or ())
        parcel, inherited = self.parcel or 0, self.inherited
        return Marking(self.model, self.scales, self.ties, relative, None, parcel, inherited)

    def recorded(
        self, case: Case, secrets: dict[str, bytes], rounds: dict[str, int]
    ) -> RecordedModel:
        weights = case.models[self.model]
        if not {*self.scales, *self.ties, *self.ties.values()} <= set(weights):
            raise CannotCheck("The claim marks tensors that its unmarked model does not have.")
        return RecordedModel(weights, self.marking, {n: secrets[n] for n in rounds}, rounds)


class IssuedCopy(MarkedModel):
    """The copy of one accused recipient that shows most."""

    recipient: str = Field(min_length=1, max_length=1000)
    round: Round
    secret: Bytes32
    """This recipient's alone."""
    evidence: ParcelEvidence | None = None
    """Present if the copy came from a parcel."""


class ModelOnRecord(MarkedModel):
    """One of the keeper's models that the test needs."""

    rounds: dict[str, Round]
    """For each accused recipient that was sent it, the round."""


class LeakGrounds(Grounds):
    """The secrets of the accused recipients, and of no other."""

    kind: Literal["fingerprints"] = "fingerprints"
    copies: tuple[IssuedCopy, ...] = Field(min_length=1, max_length=MAX_RECIPIENTS)
    history: tuple[ModelOnRecord, ...] | None = None
    """Oldest first. Without it, each copy is tested against its own model alone."""
    tries: int = Field(ge=1, lt=1 << 62)
    """How many tests the claimant says that it made. It can only weaken the claim."""
    research: bool = False
    sample: int | None = Field(default=None, ge=0, lt=len(EXTENTS))
    """Which of the samples of a large model is tested. Without it, all the weights are."""
    inherited_offsets: tuple[InheritedOffset, ...] | None = None
    """Those that the markings name by their hashes, if the suspect was traced by its answers."""

    @classmethod
    def of(
        cls,
        found: Trace,
        leaks: Sequence[Leak],
        models: Iterable[RecordedModel],
        research: bool,
        sample: int | None = None,
    ) -> Self:
        by_id, names = {m.marking.id: m for m in models}, [leak.recipient for leak in leaks]
        copies = tuple(
            IssuedCopy.of(
                by_id[leak.model_id].marking,
                recipient=leak.recipient,
                round=leak.round,
                secret=by_id[leak.model_id].secrets[leak.recipient],
            )
            for leak in leaks
        )
        history = tuple(
            ModelOnRecord.of(m.marking, rounds={n: m.rounds[n] for n in names if n in m.rounds})
            for m in by_id.values()
        )
        sent = (m.marking for m in by_id.values() if not m.rounds.keys().isdisjoint(names))
        offsets = tuple(marking.inherited_offset for marking in sent if marking.inherited_offset)
        return cls(
            copies=copies,
            history=history,
            tries=found.tries,
            research=research,
            sample=sample,
            inherited_offsets=offsets if offsets and found.method != "weights" else None,
        )

    def with_evidence(self, evidence: Mapping[str, ParcelEvidence | None]) -> Self:
        copies = (c.model_copy(update={"evidence": evidence[c.recipient]}) for c in self.copies)
        return self.model_copy(update={"copies": tuple(copies)})

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        names = {copy.recipient for copy in self.copies}
        if min(len(names), len({copy.secret for copy in self.copies})) < len(self.copies):
            raise ValueError("a recipient or a secret is repeated")
        # A model that stood twice would have its score counted twice.
        if len({model.marking.id for model in self.history or ()}) < len(self.history or ()):
            raise ValueError("a model is repeated")
        return self

    def party(self, registry: Registry | None) -> str:
        name = registry.members.names.get(None) if registry else None
        return f"{name}, as the issuer of the copies" if name else "the issuer of the copies"

    def assertion(self) -> str:
        names = ", ".join(f"“{copy.recipient}”" for copy in self.copies)
        return f"The suspect was made from what the claimant sent to {names}."

    def accused(self) -> dict[str, str]:
        return {copy.recipient: copy.model for copy in self.copies}

    def questions(self) -> dict[Question, SignedRequest]:
        parcels = (copy.evidence for copy in self.copies if copy.evidence)
        return {(own.request.digest, own.readings): own.request for own in parcels}

    @property
    def has_excerpts(self) -> bool:
        return self.sample not in (None, WHOLE_MODELS)

    def reveals(self) -> list[str]:
        count = len(self.attached())
        models = "the unmarked model" if count == 1 else f"{count} unmarked models"
        if self.has_excerpts:
            shown = f"a sample of the weights of {models}, and the tensors' names and shapes"
        else:
            shown = f"{models}, which {'carries' if count == 1 else 'carry'} nobody's fingerprint"
        revealed = [
            shown,
            "each accused recipient's secret, with which its fingerprint can be removed or forged",
        ]
        if self.questions():
            revealed.append("what was read of each parcel's bits, with which its copy can be made")
        return revealed

    def attached(self) -> set[str]:
        return {marked.model for marked in (*self.copies, *(self.history or ()))}

    def opened(self, stored: LazyWeights, sha256: str) -> LazyWeights:
        return open_excerpt(stored, sha256) if self.has_excerpts else super().opened(stored, sha256)

    def federation(self, registry: Registry | None) -> bytes | None:
        return registry.federation if registry else None

    def test(self, case: Case) -> Outcome:
        if self.has_excerpts and case.subject.suspect.weights is None:
            raise CannotCheck(_NEEDS_WEIGHTS)
        traces = [case.subject.trace(own, case.architecture) for own in self._histories(case)]
        return self.outcome(case, traces)

    def _histories(self, case: Case) -> list[History]:
        secrets = {copy.recipient: copy.secret for copy in self.copies}
        singles = [c.recorded(case, secrets, {c.recipient: c.round}) for c in self.copies]
        if not self.history:
            return [self._sampled(copy, (own,)) for copy, own in zip(self.copies, singles)]
        rounds = {model.marking.id: model.rounds for model in self.history}
        has_strangers = any(own.keys() - secrets.keys() for own in rounds.values())
        if has_strangers or any(
            rounds.get(copy.marking.id, {}).get(copy.recipient) != copy.round
            for copy in self.copies
        ):
            raise CannotCheck("The claim's history does not match its copies.")
        if self.sample is None:
            models = (m.recorded(case, secrets, m.rounds) for m in self.history)
            return [History(tuple(map(self._with_inherited_offset, models)))]
        # Each has a sample of its own, so that accusing another cannot change it.
        histories = []
        for copy in self.copies:
            own = [
                m.recorded(
                    case, secrets, {n: r for n, r in m.rounds.items() if n == copy.recipient}
                )
                for m in self.history
            ]
            histories.append(self._sampled(copy, tuple(own)))
        return histories

    def _with_inherited_offset(self, model: RecordedModel) -> RecordedModel:
        for offset in self.inherited_offsets or ():
            if offset.sha256 == model.marking.inherited:
                return replace(model, marking=replace(model.marking, inherited_offset=offset))
        return model

    def _sampled(self, copy: IssuedCopy, models: tuple[RecordedModel, ...]) -> History:
        """The history of one recipient, on the sample that the claim names."""
        if self.sample is None:
            return History(models)
        own = next(model for model in models if model.marking == copy.marking)
        sampling = sampling_of(self.sample, copy.secret, own.marking, own.lazy)
        for model in models if self.has_excerpts else ():
            require_blocks(model.lazy, sampling.everything_read(model.lazy.shapes))
        return History(models, screening_seed=sampling.seed, sampling=sampling)

    def outcome(self, case: Case, traces: Sequence[Trace]) -> Outcome:
        """Each accused recipient has its score in one of the traces."""
        tries = max(self.tries, sum(found.tries for found in traces))
        tries *= 1 if self.sample is None else len(EXTENTS)
        scores = {name: z for found in traces for name, z in found.scores.items()}
        leaks = {leak.recipient: leak for found in traces for leak in found.leaks}
        tested = {
            copy.recipient: self._weigh(copy, scores.get(copy.recipient, 0.0), tries, case)
            for copy in self.copies
        }
        shown = {name: p_value for name, (p_value, holds, _) in tested.items() if holds}
        if not shown:
            case.subject.suspect.require_no_doubt()
        verdicts = self._parcel_verdicts(case, traces, shown)
        for name, verdict in verdicts.items():
            if verdict.result is Result.REFUTED:
                del shown[name]
        upheld = [verdicts[name] for name in shown if name in verdicts]
        position = case.registry.members.keepers.get(case.claimant) if case.registry else None
        if position is not None and case.published is not None and position > case.published:
            position = None
        suspect, names = case.subject.suspect.name, ", ".join(f"“{n}”" for n in sorted(shown))
        p_value = max(shown.values()) if shown else min(found[0] for found in tested.values())
        why = _RESEARCH if self.research else doubt(p_value)
        if not why and any(SUPPLIED_NOTE in found.notes for found in traces):
            why = _PICKED
        if not why and not all(name in leaks and leaks[name].conclusive for name in shown):
            why = _OTHER_MODELS
        if not why and any(own.p_value > CONCLUSIVE for own in upheld):
            why = _FAINT_BITS if all(own.shows_bits for own in upheld) else _UNPROVED
        awaits_disclosure = not why and not all(own.shows_bits for own in upheld)
        why = _UNPROVED if awaits_disclosure else why
        if case.registry and position is None:
            shown, verdicts = {}, {}
            headline = "NOT VERIFIED: the issuer is not committed in this registry."
        elif not shown:
            headline = f"NOT VERIFIED: {suspect} is not shown to come from the copies claimed."
        elif why:
            headline = f"VERIFIED, as an indication only: {suspect} shows the fingerprint of "
            headline += f"{names}, but {why}."
        else:
            headline = f"VERIFIED: {suspect} carries the fingerprint of {names}."
        needs = f"A verdict needs {THRESHOLD:g} or less, and a conclusive one {CONCLUSIVE:g}."
        notes = [*case.subject.suspect.changes, *cautions(case.subject.examination(None, None))]
        if self.sample is not None:
            notes.insert(0, _SAMPLED)
        if len(self.attached()) > 1:
            notes.insert(0, _COMPLETE_RECORD)
        on_bits = (line for verdict in verdicts.values() for line in verdict.details)
        proved = {name for name, own in verdicts.items() if own.result is Result.PROVED}
        p_value = max([p_value, *(own.p_value for own in upheld if own.shows_bits)])
        return Outcome(
            verified=bool(shown),
            conclusive=bool(shown) and not why,
            # A fingerprint that a refuted keeper put there says nothing about the accused.
            p_value=p_value if shown or not verdicts else None,
            headline=headline,
            details=(*(line for _, _, line in tested.values()), *on_bits, needs),
            notes=tuple(notes),
            rests_on_keeper=not shown or shown.keys() != proved,
            parcel_verdicts=verdicts,
            awaits_disclosure=awaits_disclosure,
            position=position,
            also_registered=self._registered(case),
            recipients=tuple(sorted(shown)),
        )

    def _parcel_verdicts(
        self, case: Case, traces: Sequence[Trace], shown: Mapping[str, float]
    ) -> dict[str, ParcelVerdict]:
        methods = {name: found.method for found in traces for name in found.scores}
        verdicts = {}
        for copy in self.copies:
            name, evidence = copy.recipient, copy.evidence
            if evidence and name in shown:
                own = copy.recorded(case, {name: copy.secret}, {name: copy.round})
                history = self._sampled(copy, (own,))
                odds = case.subject.bits(history, name, evidence.request.digest, methods[name])
                verdicts[name] = evidence.weigh(name, copy.marking, odds, case)
        return verdicts

    def _weigh(self, copy: IssuedCopy, z: float, tries: int, case: Case) -> tuple[float, bool, str]:
        """The p-value, whether the copy shows, and a sentence that says so."""
        p_value = corrected(chance_of(z), tries)
        line = f"The fingerprint of “{copy.recipient}”: score {z:,.1f}, {stated_p_value(p_value)}."
        holds = p_value <= THRESHOLD
        if holds and (public := case.subject.base):
            own = copy.recorded(case, {copy.recipient: copy.secret}, {copy.recipient: copy.round})
            try:
                # The public model is read as the suspect was.
                base = Suspect(public.name, public.stored, base=public)
                found = trace_weights(base, self._sampled(copy, (own,)))
            except CannotCheck as error:
                line += f" The public model could not be read in the suspect's place: {error}"
            else:
                chances = (chance_of(score) for score in (z, found.scores[copy.recipient]))
                is_proven = corrected(chance_of(found.scores[copy.recipient]), tries) <= CONCLUSIVE
                # An adapter's base is a part of the suspect. But a weak fit to a public model can
                # be found by search, and must not be turned against whoever adapts that model.
                if case.subject.suspect.is_adapter and is_proven and not self.research:
                    return p_value, True, f"{line} {_IN_THE_BASE}"
                if explained_by_base(*(corrected(chance, found.tries) for chance in chances)):
                    return p_value, False, f"{line} The public model shows it too."
        return p_value, holds, line

    def _registered(self, case: Case) -> tuple[tuple[str, int], ...]:
        held = case.registry.members.fingerprint_hashes if case.registry else {}
        parts = {}
        for copy in self.copies:
            parts[f"The secret of “{copy.recipient}”"] = commitment(copy.recipient, copy.secret)
            parts[f"The unmarked model {copy.model}"] = copy.marking.id
        wanted = {part: (case.claimant, bytes.fromhex(digest)) for part, digest in parts.items()}
        return tuple((part, held[name]) for part, name in wanted.items() if name in held)
