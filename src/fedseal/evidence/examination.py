"""One suspect, in each way that it can be read or asked."""

from functools import cached_property
from typing import Any

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.evidence.alignment import aligned
from fedseal.evidence.proofs import Evidence
from fedseal.evidence.proofs.base import DecisiveProof, Findings, SupportingProof
from fedseal.evidence.queries import Ask
from fedseal.evidence.statistics import explained_by_base
from fedseal.evidence.suspects import Suspect
from fedseal.evidence.suspects.weight_files import copies, fitting, require_finite
from fedseal.marks.challenge import Challenge
from fedseal.marks.weight_mark import WeightMark
from fedseal.models.layout import Shapes
from fedseal.models.weights import Weights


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
        if self._of_base is None:
            return found
        try:
            chance = proof.count(self._of_base)["p_value"]
        except CannotCheck as error:  # for one, it lacks the head that carries the mark
            remark = f"The public model could not be read in the suspect's place: {error}"
            return found | {"remarks": (*found.get("remarks", ()), remark)}
        shown = explained_by_base(found["p_value"], chance)
        return found | {"base_p_value": chance, "shown_by_base": shown}

    @cached_property
    def _of_base(self) -> "Examination | None":
        if self.base is None:
            return None
        self.base.about = self.base.about or self.suspect.about  # so that it is built alike
        return Examination(self.base, self.reference, self.model)

    def ways_to_ask(self, challenge: Challenge) -> list[Ask]:
        """If the federation normalised its inputs, a deployed copy may do that itself, or not."""
        ask = self.suspect.questioner(challenge, self.model)
        normalise = challenge.normalisation
        return [lambda images: ask(normalise(images)), ask] if normalise else [ask]

    def readings(self, mark: WeightMark) -> list[tuple[Weights, bool]]:
        """Each form in which the marked tensors can be read, and whether it needed aligning."""
        wanted = {segment.tensor: segment.shape for segment in mark.segments}
        name = tuple(wanted.items())
        if name not in self._known:
            self._known[name] = self._find_readings(wanted)
        return self._known[name]

    def _find_readings(self, wanted: Shapes) -> list[tuple[Weights, bool]]:
        models = copies(self.suspect.require_weights(), wanted)
        for model in models:
            for name in wanted:
                require_finite(name, model[name])
        undone = []
        if self.reference:
            own = copies(self.reference.require_weights(), wanted, "reference")
            reference = fitting(own, wanted, "reference")[0]
            undone = [(r, True) for model in models for r in aligned(model, reference, wanted)]
        try:
            return [(model, False) for model in fitting(models, wanted)] + undone
        except CannotCheck:
            if not undone:
                raise
            return undone
