"""Putting a recipient's fingerprint on each model of a release, as its files are written."""

from collections.abc import Mapping
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.fingerprints.copies import marked_entries
from fedseal.fingerprints.folder import IssuedModel
from fedseal.fingerprints.issuing import Fingerprinter, HashedModel
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.planning import FEWEST_VALUES
from fedseal.fingerprints.students.trial import Measuring
from fedseal.formats.lazy_weights import Entries, LazyWeights
from fedseal.formats.writing import Contents, Part
from fedseal.formats.writing.variants import (
    Variants,
    group_variants,
    require_no_unmarked_repeat,
)


class ReleasedModel(Fingerprinter):
    """One model of a release, which stays in its files. Its copies are made as they are read."""

    def __init__(
        self, variants: Variants, keeper: Path, strength: float | None, frozen: set[str]
    ) -> None:
        super().__init__(keeper, strength, frozen=frozen)
        self.variants = variants
        self.hashed = HashedModel.of(LazyWeights(variants.weights, False), self._keeper)

    @property
    def bytes_to_store(self) -> int:
        is_stored = self._keeper.model_path(self.hashed.sha256).exists()
        return 0 if is_stored else self.hashed.weights.nbytes

    @property
    def marking(self) -> Marking:
        """That of a new ordinary copy."""
        return self._planned(self.hashed, list(self._frozen))

    def put_on_record(self, recipient: str, measuring: Measuring | None = None) -> IssuedModel:
        """Has the recipient tested from now on. It counts as delivered only once files are."""
        with self._keeper.locked():
            model = self._model_for(recipient, self.hashed, list(self._frozen), measuring)
            self._keeper.add_copy(model, recipient)
        return model

    def copy_for(self, recipient: str, model: IssuedModel) -> Entries:
        secret = self._keeper.secret_of(recipient)
        share = model.inherited_share(recipient)
        return marked_entries(self.hashed.weights, model.marking, secret, share)


class Marker:
    """Hashes the models of a release, and gives the tensors that differ in each copy."""

    def __init__(
        self,
        contents: Contents,
        keeper: Path,
        strength: float | None,
        frozen: Mapping[Part, set[str]],
    ) -> None:
        """`frozen` has each part's tensors that are public."""
        self._frozen = frozen
        self.released: list[ReleasedModel] = []
        self.models: dict[str, list[IssuedModel]] = {}
        """For each recipient, the unmarked models of its copy."""
        self.strengths: dict[Part, float | None] = {}
        # Beside a model, a part that is constant, public or tiny is copied as it is.
        models = [part for part in contents.parts if self._free_values(part) >= FEWEST_VALUES]
        for variants in group_variants(models or contents.parts):
            public = {name for part in variants.parts for name in frozen[part]}
            self.released.append(ReleasedModel(variants, keeper, strength, public))
        self._is_checked = False

    def _free_values(self, part: Part) -> int:
        """The number of values in the part's matrices that are not frozen."""
        if part.is_record:
            return 0
        free = (entry for name, entry in part.tensors.items() if name not in self._frozen[part])
        return sum(entry.size for entry in free if not entry.integer and entry.shape[1:])

    def changes_for(self, recipient: str, measuring: Measuring | None) -> dict[Part, Entries]:
        if measuring and len(self.released) > 1:
            labels = ", ".join(released.variants.parts[0].label for released in self.released)
            raise FedsealError(
                f"The release holds several models ({labels}), and --model can run only one. To "
                "measure copies, issue that one alone."
            )
        changed: dict[Part, Entries] = {}
        for released in self.released:
            model = released.put_on_record(recipient, measuring)
            changed |= released.variants.changes(released.copy_for(recipient, model))
            self.models.setdefault(recipient, []).append(model)
            self.strengths |= dict.fromkeys(released.variants.parts, model.marking.strength)
        self.require_no_unmarked_repeat(changed)
        return changed

    def require_no_unmarked_repeat(self, changed: Mapping[Part, Entries]) -> None:
        if not self._is_checked:  # every recipient's offsets are on the same tensors
            require_no_unmarked_repeat(changed, self._frozen)
            self._is_checked = True
