"""One suspect, in each way that it can be read or asked."""

from functools import cached_property
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.models.weights import Weights
from fedseal.statistics import THRESHOLD, explained_by_base
from fedseal.suspects.opening import open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.watermarks.answer_readings import ways_to_ask
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.disguised import aligned_to_base, fitted_to_reference
from fedseal.watermarks.marked_tensors import marked_tensors
from fedseal.watermarks.proofs import Evidence
from fedseal.watermarks.proofs.base import DecisiveProof, Findings, SupportingProof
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
        self._known: dict[Any, list[tuple[Weights, bool]]] = {}
        self._asks: dict[Challenge, list[Ask]] = {}
        self._is_unaligned = False
        suspect.base = base or suspect.base

    def decisive(self, key: Evidence) -> Findings:
        """The count on which the verdict rests."""
        proof = key.decisive_proof()
        return self.count(proof) | {"evidence": proof.name, "unit": proof.unit}

    def supporting(self, key: Evidence) -> list[Findings]:
        """What is reported beside the verdict."""
        return [proof.report(self) for proof in key.proofs() if isinstance(proof, SupportingProof)]

    def count(self, proof: DecisiveProof[Any]) -> Findings:
        """A proof's count, and whether the public model shows it too."""
        found = proof.count(self)
        if self._is_unaligned and found["p_value"] > THRESHOLD:
            found |= {"remarks": (*found.get("remarks", ()), _UNALIGNED)}
        if self._of_base is None:
            return found
        if self._of_base.suspect.weights is not None or not proof.by_queries:
            self._of_base.suspect.require_weights()  # a damaged base must not pass for a clean one
        if proof.by_queries and not self._can_ask_base:
            raise CannotCheck(
                "The public model must be queried as the suspect is, and its file does not say "
                "which model it is. Name it with --model."
            )
        try:
            public = proof.count(self._of_base)
        except CannotCheck as error:  # for one, it lacks the head that carries the mark
            remark = f"The public model could not be read in the suspect's place: {error}"
            return found | {"remarks": (*found.get("remarks", ()), remark)}
        shown = explained_by_base(found["p_value"], public["p_value"])
        if shown and found["unfitted_p_value"] <= THRESHOLD:
            # The suspect needed no reference, so the base is not read through one either.
            shown = explained_by_base(found["unfitted_p_value"], public["unfitted_p_value"])
        return found | {"base_p_value": public["p_value"], "shown_by_base": shown}

    @property
    def _can_ask_base(self) -> bool:
        base = self.base
        return bool(
            base and (base.can_be_queried or self.model is not None or "model" in base.about)
        )

    @cached_property
    def _of_base(self) -> "Examination | None":
        if self.base is None:
            return None
        self.base.about = self.base.about or self.suspect.about  # so that it is built alike
        # Less itself, the base has a LoRA update of zero.
        return Examination(open_suspect(self.base, base=self.base), self.reference, self.model)

    def ways_to_ask(self, challenge: Challenge) -> list[Ask]:
        """Each way to read the suspect's answers as classes. Each is one try."""
        if challenge not in self._asks:
            self._asks = {challenge: ways_to_ask(self.suspect, challenge, self.model)}
        return self._asks[challenge]

    def readings(self, mark: WeightMark) -> list[tuple[Weights, bool]]:
        """Each form in which the marked tensors can be read, and whether it needed aligning."""
        name = tuple((segment.tensor, segment.shape) for segment in mark.segments)
        if name not in self._known:
            self._known[name] = self._find_readings(mark)
        return self._known[name]

    def _find_readings(self, mark: WeightMark) -> list[tuple[Weights, bool]]:
        undone = [(weights, False) for weights in aligned_to_base(self.suspect, mark)]
        if self.reference:
            fitted = fitted_to_reference(self.suspect, self.reference, mark)
            undone += [(weights, True) for weights in fitted]
            self._is_unaligned |= not fitted
        try:
            return [(weights, False) for weights in marked_tensors(self.suspect, mark)] + undone
        except CannotCheck:
            if not undone:
                raise
            return undone
