"""One set of weights in a suspect: a file, or the shards of an index."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats import lora
from fedseal.formats.decoding import decoded
from fedseal.formats.layouts import in_layout_of
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.matching import (
    Copy,
    OtherArchitecture,
    Reference,
    find_copies,
    shapes_of,
)
from fedseal.formats.merging import is_adapter, merged_models
from fedseal.formats.names import plain_name
from fedseal.formats.stored_model import StoredModel
from fedseal.formats.surgery import restored


class WeightSet:
    """Weights that may hold several models, with the base that an adapter among them needs."""

    def __init__(self, name: str, stored: StoredModel, doubts: list[str]) -> None:
        """Each reason why a mark might be missed is added to `doubts`."""
        self.name, self._settings, self._doubts = name, stored.adapter_config, doubts
        self.weights = LazyWeights(decoded(stored.entries, stored.config))
        self.base: Sequence[WeightSet] = ()
        self.changes: list[str] = []
        """What was found to have been done to the layers and the vocabulary, in sentences."""
        self._config, self._checked = stored.config, stored.is_remote

    @property
    def is_adapter(self) -> bool:
        return is_adapter(self.weights, self._settings)

    def checked(self) -> LazyWeights:
        """The weights, of which none is NaN."""
        if not self._checked:
            self.weights.require_undamaged()
            self._checked = True
        return self.weights

    def merged(self) -> list[LazyWeights]:
        """Each whole model that an adapter makes of its base. Other weights stay as they are."""
        weights = self.checked()
        if not self.is_adapter:
            return [weights]
        return merged_models(self.name, weights, self._settings, [one.weights for one in self.base])

    def copies(
        self, reference: Reference, partial: bool = False, any_shape: bool = False
    ) -> list[Copy]:
        """Each model in the weights, under the reference's names. Each is one try."""
        models, unmerged = [self.checked()], None
        if not is_adapter(reference, {}):
            try:
                models = self.merged()
            except CannotCheck as error:  # a head or frozen weights may lie beside the adapter
                unmerged = error
        found, causes, wanted = [], [], shapes_of(reference)
        for weights in models:
            try:
                laid_out = LazyWeights(in_layout_of(wanted, weights.entries, self._config))
                found += find_copies(laid_out, reference, partial=partial, any_shape=any_shape)
            except CannotCheck as error:
                doubts = [entry.doubt for entry in weights.entries.values() if entry.doubt]
                causes.append(CannotCheck(f"{error} {doubts[0]}") if doubts else error)
        if not found:
            raise unmerged or causes[0]
        self._note_doubts(copy.everything if partial else copy for copy in found)
        if unmerged:
            layers = {plain_name(name).rpartition(".")[0] for name in found[0]}
            beside = [name for name in found[0].everything if is_adapter([name], {})]
            if partial or any(name.startswith(f"{one}.") for name in beside for one in layers):
                self._doubts.append(str(unmerged))
        return self._restored(found, reference) if partial and not any_shape else found

    def _restored(self, copies: list[Copy], reference: Reference) -> list[Copy]:
        """Puts layers and tokens back where they were, which needs the reference's values."""
        if not isinstance(reference, LazyWeights):
            tensors = {name: one for name, one in reference.items() if isinstance(one, Tensor)}
            if len(tensors) < len(reference):
                return copies
            reference = LazyWeights.of(tensors)
        found = []
        for copy in copies:
            restoration = restored(copy.everything.entries, reference)
            self.changes += [change for change in restoration.changes if change not in self.changes]
            found += [Copy(model, reference.shapes, False) for model in restoration.models]
        return [copy for copy in found if copy] or copies

    def lora_updates(self, reference: Reference) -> list[LazyWeights]:
        """B @ A for the reference's pairs, by the name of A, up to a positive scale.

        It comes from each adapter in the weights, and from each whole model less the base.
        """
        weights, shapes = self.checked(), shapes_of(reference)
        updates = lora.adapter_updates(weights, shapes)
        whole = lora.adapted_layers(weights, shapes)
        self._note_doubts([*updates, *whole])
        if whole and self.base:
            bases = [b for one in self.base for b in lora.adapted_layers(one.weights, shapes)[:1]]
            if not bases:
                raise CannotCheck(
                    f"The base {self.base[0].name} lacks the layers that LoRA adapted."
                )
            moved = [max((lora.difference(m, base) for base in bases), key=len) for m in whole]
            # Beside an adapter, the frozen weights matter only if something was merged into them.
            updates += [m for m in moved if not updates or any(t.any() for t in m.values())]
        if updates:
            return updates
        if whole:
            raise CannotCheck(
                f"{self.name} is a whole model, and the mark is in a LoRA adapter that may be "
                "merged into it. Give the model that training began from as --base."
            )
        raise OtherArchitecture(
            f"{self.name} has none of the layers that LoRA adapted. It is another architecture, "
            "or its layers were renamed."
        )

    def _note_doubts(self, models: Iterable[LazyWeights]) -> None:
        self._doubts += [e.doubt for model in models for e in model.entries.values() if e.doubt][:1]
