"""Reading one suspect in each way that a mark could lie in it, and handing that to a proof."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.statistics import THRESHOLD, explained_by_base
from fedseal.suspects.opening import open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.watermarks.answer_readings import ways_to_ask
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.count import Count, with_remark
from fedseal.watermarks.disguised import aligned_to_base, fitted_to_reference
from fedseal.watermarks.marked_tensors import marked_tensors
from fedseal.watermarks.proofs import AnyProof, ChallengeProof, WeightReading
from fedseal.watermarks.queries import Ask
from fedseal.watermarks.weight_mark import WeightMark

_UNALIGNED = "The marked layers do not match the reference's, so they were read only as they are."


class Examination:
    """Tests one suspect for any number of keys, and reads it only once."""

    def __init__(
        self,
        suspect: Suspect,
        reference: Suspect | None,
        model: str | nn.Module | None,
        base: Suspect | None = None,
    ) -> None:
        self.suspect, self.reference, self.model, self.base = suspect, reference, model, base
        self._readings: dict[object, list[WeightReading]] = {}
        self._asks: dict[Challenge, list[Ask]] = {}
        suspect.base = base or suspect.base

    def count(self, proof: AnyProof) -> Count:
        """The suspect's count, and whether the public model shows the mark too."""
        count = self._own_count(proof)
        if self._of_base is None:
            return count
        self._of_base._require_usable_as_base(by_queries=isinstance(proof, ChallengeProof))
        try:
            public = self._of_base._own_count(proof)
        except CannotCheck as error:  # for one, it lacks the head that carries the mark
            remark = f"The public model could not be read in the suspect's place: {error}"
            return with_remark(count, remark)
        shown = explained_by_base(count.p_value, public.p_value)
        if shown and count.unfitted_p_value <= THRESHOLD:
            # The suspect needed no reference, so the base is not read through one either.
            shown = explained_by_base(count.unfitted_p_value, public.unfitted_p_value)
        return replace(count, base_p_value=public.p_value, shown_by_base=shown)

    def asks(self, challenge: Challenge) -> list[Ask]:
        """Each way to read the suspect's answers as classes. Each is one try."""
        if challenge not in self._asks:
            self._asks = {challenge: ways_to_ask(self.suspect, challenge, self.model)}
        return self._asks[challenge]

    def readings(self, mark: WeightMark) -> list[WeightReading]:
        """Each form in which the marked tensors can be read. Each is one try."""
        tensors = tuple((segment.tensor, segment.shape) for segment in mark.segments)
        if tensors not in self._readings:
            self._readings[tensors] = self._read(mark)
        return self._readings[tensors]

    def _own_count(self, proof: AnyProof) -> Count:
        if isinstance(proof, ChallengeProof):
            return proof.count(self.asks(proof.record))
        readings = self.readings(proof.placement)
        count = proof.count(readings)
        is_unaligned = self.reference and not any(reading.aligned for reading in readings)
        if is_unaligned and count.p_value > THRESHOLD:
            return with_remark(count, _UNALIGNED)
        return count

    def _read(self, mark: WeightMark) -> list[WeightReading]:
        undisguised = [WeightReading(w, aligned=False) for w in aligned_to_base(self.suspect, mark)]
        if self.reference:
            fitted = fitted_to_reference(self.suspect, self.reference, mark)
            undisguised += [WeightReading(weights, aligned=True) for weights in fitted]
        try:
            as_stored = marked_tensors(self.suspect, mark)
        except CannotCheck:
            if not undisguised:
                raise
            as_stored = []
        return [WeightReading(weights, aligned=False) for weights in as_stored] + undisguised

    @cached_property
    def _of_base(self) -> "Examination | None":
        if self.base is None:
            return None
        self.base.about = self.base.about or self.suspect.about  # so that it is built alike
        # Less itself, the base has a LoRA update of zero.
        return Examination(open_suspect(self.base, base=self.base), self.reference, self.model)

    def _require_usable_as_base(self, by_queries: bool) -> None:
        """A base that is damaged or cannot be run must not pass for one without the mark."""
        base = self.suspect
        if base.weights is not None or not by_queries:
            base.require_weights()
        can_be_run = base.can_be_queried or self.model is not None or "model" in base.about
        if by_queries and not can_be_run:
            raise CannotCheck(
                "The public model must be queried as the suspect is, and its file does not say "
                "which model it is. Name it with --model."
            )
