"""What can be asked of a suspect, whatever its form."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fedseal.errors import CannotCheck
from fedseal.evidence.queries import Ask
from fedseal.evidence.suspects import lora
from fedseal.evidence.suspects.answers import Inputs, Outputs, Queryable
from fedseal.evidence.suspects.building import Model, build_model, float_shapes
from fedseal.evidence.suspects.decoding import decoded
from fedseal.evidence.suspects.functions import Function
from fedseal.evidence.suspects.lazy_weights import LazyWeights
from fedseal.evidence.suspects.matching import Copy, Reference, find_copies, shapes_of
from fedseal.evidence.suspects.names import plain_name
from fedseal.evidence.suspects.readings import Questioning
from fedseal.evidence.suspects.stored_model import StoredModel, hash_of_files
from fedseal.evidence.suspects.weight_files import from_checkpoint
from fedseal.marks.challenge import Challenge
from fedseal.models.build import BUILT_IN
from fedseal.models.weights import load_weights


class Suspect:
    """A model under examination: weights to read, something to query, or both."""

    def __init__(
        self,
        name: str,
        stored: StoredModel | None = None,
        queryable: Queryable | None = None,
        base: "Suspect | None" = None,
    ) -> None:
        self.name, self.base, self._queryable = name, base, queryable
        self.stored = stored or StoredModel({})
        self.about: Mapping[str, Any] = self.stored.about
        self.weights: LazyWeights | None = None
        if self.stored.entries or not queryable:
            self.weights = LazyWeights(decoded(self.stored.entries, self.stored.config))
        self._checked = False
        self._doubts = list(self.stored.doubts)

    @cached_property
    def sha256(self) -> str | None:
        """It covers every file that was read."""
        return hash_of_files(self.stored.files) if self.stored.files else None

    def require_weights(self) -> LazyWeights:
        """The weights, of which none is NaN."""
        if self.weights is None:
            raise CannotCheck(
                f"This key's mark is read from weights, and {self.name} can only be queried. "
                "Give a safetensors or PyTorch file."
            )
        if not self._checked:
            for name in self.weights:
                self.weights[name]
            self._checked = True
        return self.weights

    def copies(
        self, reference: Reference, partial: bool = False, any_shape: bool = False
    ) -> list[Copy]:
        """Each model in the suspect, under the reference's names. Each is one try."""
        weights, unmerged = self.require_weights(), None
        if not any(".lora_" in name for name in reference):
            try:
                weights = self.merged()
            except CannotCheck as error:  # a head or frozen weights may lie beside the adapter
                unmerged = error
        try:
            found = find_copies(weights, reference, partial=partial, any_shape=any_shape)
        except CannotCheck as error:
            doubts = [entry.doubt for entry in weights.entries.values() if entry.doubt]
            raise unmerged or CannotCheck(" ".join([str(error), *doubts[:1]])) from None
        self._note_doubts(copy.everything if partial else copy for copy in found)
        if unmerged:
            adapted = {f"{pair.layer}.weight" for pair in lora.lora_pairs(found[0].everything)}
            if partial or not adapted.isdisjoint(map(plain_name, found[0])):
                self._doubts.append(str(unmerged))
        return found

    def merged(self) -> LazyWeights:
        """The whole model that an adapter makes of its base. Other weights stay as they are."""
        weights = self.require_weights()
        if not (pairs := lora.lora_pairs(weights)):
            return weights
        if self.base is None and not lora.adapted_layers(weights, weights.shapes):
            raise CannotCheck(
                f"{self.name} is an adapter of {len(pairs)} layers, not a whole model. Give the "
                "model that it was trained on as --base."
            )
        base = self.base.require_weights() if self.base else None
        return lora.merged_model(weights, self.stored.adapter_config, base)

    def lora_updates(self, reference: Reference) -> list[LazyWeights]:
        """The suspect's B @ A for the reference's pairs, by the name of A, up to a positive scale.

        It comes from each adapter in the suspect, and from each whole model less the base.
        """
        weights, shapes = self.require_weights(), shapes_of(reference)
        updates = lora.adapter_updates(weights, shapes)
        whole = lora.adapted_layers(weights, shapes)
        self._note_doubts(whole)
        if whole and self.base:
            base = lora.adapted_layers(self.base.require_weights(), shapes)
            if not base:
                raise CannotCheck(f"The base {self.base.name} lacks the layers that LoRA adapted.")
            moved = [lora.difference(model, base[0]) for model in whole]
            # Beside an adapter, the frozen weights matter only if something was merged into them.
            updates += [m for m in moved if not updates or any(t.any() for t in m.values())]
        if updates:
            return updates
        if whole:
            raise CannotCheck(
                f"{self.name} is a whole model, and the mark is in a LoRA adapter that may be "
                "merged into it. Give the model that training began from as --base."
            )
        raise CannotCheck(
            f"{self.name} has none of the layers that LoRA adapted. It is another architecture, "
            "or its layers were renamed."
        )

    def _note_doubts(self, models: Iterable[LazyWeights]) -> None:
        self._doubts += [e.doubt for model in models for e in model.entries.values() if e.doubt][:1]

    def require_no_doubt(self) -> None:
        """Raises if a mark could have been missed, so that "not found" would be no answer."""
        if self._doubts:
            raise CannotCheck(
                f"No mark was found in {self.name}, but one may have been missed. {self._doubts[0]}"
            )

    @property
    def can_be_queried(self) -> bool:
        return self._queryable is not None

    @property
    def inputs_sent(self) -> int:
        return self._queryable.inputs_sent if self._queryable else 0

    def answers(self, inputs: Inputs) -> Outputs:
        """Every output, with a row for each input. Floats are float64, and may be NaN."""
        if self._queryable is None:
            raise CannotCheck(f"{self.name} holds only weights. Name its model with --model.")
        return self._queryable.answers(inputs)

    def ways_to_ask(self, challenge: Challenge, model: Model | None) -> list[Ask]:
        """A function from images to classes for each reading of the suspect. Each is one try."""
        own = [self._queryable] if self._queryable else None
        each = own or self.runnable(model, challenge.shape, challenge.classes)
        asked = [Questioning(copy, challenge, try_bytes=bool(own)) for copy in each]
        self._doubts += [doubt for copy in asked for doubt in copy.doubts][:1]
        return [ask for copy in asked for ask in copy.asks]

    def runnable(
        self, model: Model | None, shape: tuple[int, ...] | None = None, classes: int | None = None
    ) -> list[Queryable]:
        """Each copy of the weights, loaded into the architecture that `model` names."""
        recorded = self.about.get("model")
        recorded = recorded if isinstance(recorded, dict) else {}
        # A file never chooses what is imported, so only a built-in name in it is obeyed.
        if model is None and str(recorded.get("name")) not in BUILT_IN:
            raise CannotCheck(
                f"This key is checked by queries, and {self.name} does not say which model it is. "
                f"Name it with --model: {', '.join(BUILT_IN)}, timm:NAME, file.py:build or a "
                "Hugging Face folder."
            )
        given = recorded["name"] if model is None else model
        built = build_model(given, shape, classes, self.require_weights(), recorded.get("width"))
        if (
            self.base is None
            and lora.lora_pairs(self.require_weights())
            and Path(str(given)).is_dir()
        ):
            self.base = Suspect(str(given), from_checkpoint(built.state_dict()))
        runnable: list[Queryable] = []
        for copy in self.copies(float_shapes(built)):
            built = build_model(built) if runnable else built
            load_weights(built, copy)
            runnable.append(Function(built))
        return runnable
