"""What ties a leak to a recipient without the keeper's word: the bits that only it knew."""

from dataclasses import replace
from statistics import fmean
from typing import Self

from pydantic import Field, model_validator
from scipy.special import bdtr, expit

from fedseal.disputes.grounds import Case
from fedseal.disputes.parcel_verdict import ParcelVerdict, Result
from fedseal.disputes.subject import Subject
from fedseal.errors import FedsealError
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import History
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.result import Leak
from fedseal.parcels.bits import Odds, sure_readings
from fedseal.parcels.disclosing import readings_from, readings_text
from fedseal.parcels.documents import DeliveryNote, Disclosure, ModelTags, SignedRequest, model_tag
from fedseal.parcels.kept_requests import request_behind
from fedseal.parcels.members import registered_key
from fedseal.parcels.protocol import BLOCKS, H, Readings, times
from fedseal.parcels.recovery import recover_number
from fedseal.records import Blob, Record
from fedseal.registry.entries import Name
from fedseal.statistics import CONCLUSIVE, THRESHOLD, Tally, corrected
from fedseal.wording import command_line, counted, stated_p_value

NUMBER_BYTES = BLOCKS // 8
_MOST_RELIABLE = 0.9
"""No reading is trusted more than this when it is used to clear somebody."""

_BY_NUMBER = (
    "The suspect shows a secret number that only {name} knew. The keeper could learn it only from "
    "the copy that {name} unpacked, so that copy got out."
)
_CONVICTED = (
    "The disclosure of {name} convicts it: the suspect shows secret bits that the keeper could "
    "learn only from the copy that {name} unpacked. So that copy got out."
)
_CLEARED = (
    "The disclosure of {name} clears it: the bits in the suspect are not those of its copy. Only "
    "somebody with the keeper's secrets could put its fingerprint on another."
)
_LACKS_KEY = (
    "The suspect shows the secret bits of whoever signed a request as {name}, but the keeper could "
    "have signed that itself. The arbiter needs the public key of {name}, from a contract or "
    "from {name}, and gives it as --recipient-key."
)
_IN_THE_REGISTRY = (
    "The claim's registry holds that key for {name}. But a server names its own members, and can "
    "publish and stamp a registry with one that it made up. If the registry that the members hold "
    "has this key for the accused, give it as --recipient-key."
)
_NOT_RECOVERED = (
    "The keeper never saw the copy of {name}, but it has not recovered that copy's secret number "
    "from the suspect. So it could have made the suspect itself. "
)
_UNANSWERED = _NOT_RECOVERED + "A disclosure by {name} could settle that."
_REFUSED = _NOT_RECOVERED + "The arbiter states that {name} refused a disclosure."
_NUMBER_NOT_SHOWN = (
    "The keeper knows the secret number of {name}, but the suspect does not show it."
)
_TOO_FEW_BITS = (
    "The disclosure of {name} speaks against it, since luck would not give so many of its secret "
    "bits. But they are too few to convict: a keeper can learn a few bits without the copy, from "
    "what a recipient reports of it."
)
_OPEN_TO_ANY_MODEL = (
    " Its request names no model, so only the keeper says which model that copy was of. {name} can "
    "dispute that with the note that came in its parcel."
)
_NOTE_OF_ANOTHER_KEEPER = (
    "The suspect shows the secret bits of {name}, so its copy of some model got out. But its "
    "request names neither keeper nor model, and it shows a note that its parcel came from a "
    "keeper with another key. The claimant could have taken the bits from that copy, and made the "
    "suspect itself. Or {name} could have made the note."
)
_UNSETTLED = (
    "The disclosure of {name} neither convicts nor clears it: the suspect shows too little of the "
    "bits that the claim states."
)


class ParcelEvidence(Record):
    """A recipient's signed request, and what the keeper read of its bits in the suspect."""

    request: SignedRequest
    release: Name | None = None
    models: ModelTags
    readings: str = Field(pattern="^[0-9a-f]{1,200}$")
    """They are fixed before the accused is asked."""
    number: Blob | None = Field(default=None, min_length=NUMBER_BYTES, max_length=NUMBER_BYTES)
    """Absent if it could not be recovered."""

    @classmethod
    def gather(
        cls, subject: Subject, keeper: KeeperFolder, history: History, leak: Leak, method: str
    ) -> Self | None:
        """None unless the copy that leaked came from a parcel."""
        own = (d for d in keeper.deliveries if d.recipient == leak.recipient and d.request)
        if (delivery := next((d for d in own if leak.model_id in d.markings), None)) is None:
            return None
        request = request_behind(keeper, delivery)
        model = next(model for model in history.models if model.marking.id == leak.model_id)
        odds = subject.bits(history.only(model), leak.recipient, request.digest, method)
        number = recover_number(odds, request.number_point)
        return cls(
            request=request,
            release=delivery.label,
            models=tuple(map(model_tag, delivery.models)),
            readings=readings_text(sure_readings(odds), request),
            number=None if number is None else number.to_bytes(NUMBER_BYTES, "little"),
        )

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        try:
            readings_from(self.readings, self.request)
        except FedsealError:
            raise ValueError("no disclosure could answer its readings") from None
        return self

    def weigh(self, recipient: str, marking: Marking, odds: Odds, case: Case) -> ParcelVerdict:
        """`odds` is what the arbiter itself read from the suspect."""
        name, keys = f"“{recipient}”", case.answers.keys.get(recipient, frozenset())
        disclosure = case.answers.disclosures.get((self.request.digest, self.readings))
        registry = case.registry
        if fault := self._fault(recipient, marking, keys, case.claimant, disclosure):
            reason = f"The claim against {{name}} fails: {fault}."
            return ParcelVerdict(Result.REFUTED, reason, (self._terms(name),))
        read = readings_from(self.readings, self.request)
        if self.number is not None:
            found = _by_number(name, int.from_bytes(self.number, "little"), odds)
        elif disclosure:
            found = _by_disclosure(name, disclosure, read, odds)
        else:
            reason = _REFUSED if recipient in case.answers.refused else _UNANSWERED
            how = f"{name} can answer, and so be convicted or cleared, with: {self._command}"
            found = ParcelVerdict(Result.OPEN, reason, (how,), _agreement(read, odds).p_value)
        details = [self._terms(name), *found.details]
        if found.result is Result.PROVED and not keys:
            found = replace(found, result=Result.UNBOUND, reason=_LACKS_KEY)
        if keys:
            details.append("The key that signed that request is the one that the arbiter gave.")
        elif registry and registered_key(registry, recipient) == self.request.terms.public_key:
            details.append(_IN_THE_REGISTRY.format(name=name))
        found = replace(found, details=tuple(details))
        if found.result is Result.PROVED and not self.request.terms.models:
            return self._for_open_request(found, name, self._note_in(disclosure), case.claimant)
        return found

    def _for_open_request(
        self, found: ParcelVerdict, name: str, note: DeliveryNote | None, claimant: bytes
    ) -> ParcelVerdict:
        """Whoever has seen a real leak knows its number, and can put that on another model."""
        if note and note.keeper == claimant:
            detail = f"The note that {name} shows is the claimant's, and names the models claimed."
        elif note and not self.request.terms.keeper:
            detail = f"The note of {name} is signed with the key {note.keeper.hex()}."
            found = replace(found, result=Result.UNBOUND, reason=_NOTE_OF_ANOTHER_KEEPER)
        else:
            detail = f"If it was sent another model, {name} shows that with: {self._command}"
            found = replace(found, reason=found.reason + _OPEN_TO_ANY_MODEL)
        return replace(found, details=(*found.details, detail))

    def _note_in(self, disclosure: Disclosure | None) -> DeliveryNote | None:
        """The note that the accused shows, if it is signed and answers this request."""
        note = disclosure.note if disclosure else None
        if note and note.request == self.request.digest and note.is_signed_by(note.keeper):
            return note
        return None

    @property
    def _command(self) -> str:
        options = "--readings", self.readings, "--out", "answer.disclosure"
        return command_line("disclose", "SECRET", *options)

    def _terms(self, name: str) -> str:
        terms = self.request.terms
        keeper = f"the keeper {terms.keeper.hex()}" if terms.keeper else "no keeper"
        release = f"the release “{terms.release}”" if terms.release else "no release"
        models = counted(len(terms.models), "model") if terms.models else "no model"
        return (
            f"The request in the name of {name} has the hash {self.request.digest.hex()}, and is "
            f"signed with the key {terms.public_key.hex()}. Its signer dated it {terms.made}. It "
            f"names {keeper}, {release} and {models}."
        )

    def _fault(
        self,
        recipient: str,
        marking: Marking,
        keys: frozenset[bytes],
        claimant: bytes,
        disclosure: Disclosure | None,
    ) -> str | None:
        terms, note = self.request.terms, self._note_in(disclosure)
        if fault := self.request.fault():
            return f"the request is not valid, since {fault}"
        if terms.recipient != recipient:
            return "the request is in another's name"
        if keys and terms.public_key not in keys:
            return "the request was signed with another key than the arbiter has for it"
        if model_tag(marking.sha256) not in self.models:
            return "the claim is about a model that was not in the parcel"
        if breach := terms.breach(claimant, self.release, self.models):
            return f"its request names {breach}"
        sent = self.release, self.models
        if note and note.keeper == claimant and (note.release, note.models) != sent:
            return "the keeper signed a note that it sent another release or model for this request"
        if self.number is not None:
            number = int.from_bytes(self.number, "little")
            if times(number, H) != self.request.number_point:
                return "the number that the keeper states is not the one in the request"
        return None


def provable_leak(
    subject: Subject, keeper: KeeperFolder, history: History, leak: Leak, method: str
) -> tuple[Leak, ParcelEvidence | None]:
    """Of a recipient's copies that show, one whose number is recovered, or else the strongest."""
    strongest = ParcelEvidence.gather(subject, keeper, history, leak, method)
    if strongest and strongest.number:
        return leak, strongest
    for model in history.models:
        round = model.rounds.get(leak.recipient)
        if round is not None and round in leak.rounds and model.marking.id != leak.model_id:
            other = replace(leak, round=round, model_id=model.marking.id)
            evidence = ParcelEvidence.gather(subject, keeper, history, other, method)
            if evidence and evidence.number:
                return other, evidence
    return leak, strongest


def _by_number(name: str, number: int, odds: Odds) -> ParcelVerdict:
    shown = _agreement({block: number >> block & 1 for block in sure_readings(odds)}, odds)
    detail = (
        f"The claim states the secret number of {name}, and it is the one in the request. Of its "
        f"bits, {shown.trials} were read from the suspect, and {shown.matches} of those match: "
        f"{stated_p_value(shown.p_value)}."
    )
    if shown.p_value > THRESHOLD:
        return ParcelVerdict(Result.OPEN, _NUMBER_NOT_SHOWN, (detail,), shown.p_value)
    return ParcelVerdict(Result.PROVED, _BY_NUMBER, (detail,), shown.p_value)


def _by_disclosure(name: str, disclosure: Disclosure, read: Readings, odds: Odds) -> ParcelVerdict:
    right, shown = Tally(disclosure.matches, len(read), 0.5), _agreement(read, odds)
    # The keeper may know whether its parcel opened, and the answer to each earlier claim.
    guessed = corrected(right.p_value, 2 * (BLOCKS + 1) ** disclosure.earlier)
    details: tuple[str, ...] = (
        f"The claim read {right.trials} bits from the suspect, and this check read {shown.matches} "
        f"of them alike. The disclosure of {name} proves that {right.matches} are its own. "
        f"Guessing gets about half, and gets so many with {stated_p_value(guessed)}.",
    )
    if disclosure.earlier:
        details += (
            f"{name} says that it has answered {counted(disclosure.earlier, 'earlier claim')}. "
            "That chance allows for what the keeper could have learnt from the answers.",
        )
    if (p_value := max(guessed, shown.p_value)) <= THRESHOLD:
        # The keeper chose both versions, so a score or a hash of the copy can betray some bits.
        if guessed > CONCLUSIVE:
            return ParcelVerdict(Result.OPEN, _TOO_FEW_BITS, details, p_value)
        return ParcelVerdict(Result.PROVED, _CONVICTED, details, p_value)
    reliability = fmean(expit(odds[block] if bit else -odds[block]) for block, bit in read.items())
    as_few = bdtr(right.matches, right.trials, min(reliability, _MOST_RELIABLE))
    if guessed > THRESHOLD and as_few <= THRESHOLD:
        return ParcelVerdict(Result.REFUTED, _CLEARED, details)
    return ParcelVerdict(Result.OPEN, _UNSETTLED, details)


def _agreement(bits: Readings, odds: Odds) -> Tally:
    """A block of which nothing was read agrees with neither bit."""
    matches = sum(odds[block] > 0 if bit else odds[block] < 0 for block, bit in bits.items())
    return Tally(matches, len(bits), 0.5)
