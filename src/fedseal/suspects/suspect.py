"""What can be asked of a suspect, whatever its form."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from fedseal.errors import CannotCheck
from fedseal.formats.files.checkpoint import from_checkpoint
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.matching import Copy, OtherArchitecture, Reference
from fedseal.formats.merging import is_adapter
from fedseal.formats.stored_model import StoredModel, hash_of_files, hash_of_hashes
from fedseal.formats.weight_set import WeightSet
from fedseal.models.build import BUILT_IN
from fedseal.models.weights import load_weights
from fedseal.suspects.answers import Queryable
from fedseal.suspects.building import Model, build_model, float_shapes
from fedseal.suspects.functions import Function

Found = TypeVar("Found")


class Suspect:
    """A model under examination: weights to read, something to query, or both."""

    is_named = True
    """Whether its name tells it from other suspects, as a path or a URL does."""

    def __init__(
        self,
        name: str,
        stored: StoredModel | None = None,
        queryable: Queryable | None = None,
        base: "Suspect | None" = None,
    ) -> None:
        self.name, self.base, self.queryable = name, base, queryable
        self.stored = stored or StoredModel({})
        self.about: Mapping[str, Any] = self.stored.about
        self._doubts = list(self.stored.doubts)
        self._sets = [WeightSet(one.place, one, self._doubts) for one in self.stored.others]
        if self.stored.entries or not (queryable or self._sets):
            self._sets.insert(0, WeightSet(name, self.stored, self._doubts))
        self.weights: LazyWeights | None = self._sets[0].weights if self._sets else None

    @cached_property
    def sha256(self) -> str | None:
        """It covers every file that was read."""
        return hash_of_hashes(self._hashes) if self.stored.files else None

    @cached_property
    def file_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that was read, by its path in the folder that holds them all."""
        files = [file.absolute() for file in self.stored.files]
        home = os.path.commonpath([file.parent for file in files]) if files else ""
        return {f.relative_to(home).as_posix(): own for f, own in zip(files, self._hashes)}

    @cached_property
    def _hashes(self) -> list[str]:
        return [hash_of_files([file]) for file in self.stored.files]

    def require_weights(self) -> LazyWeights:
        """The weights of the one model that is meant, of which none is NaN."""
        sets = self.weight_sets()
        if len(sets) > 1 and not self.stored.entries:
            listed = ", ".join(one.name for one in sets[:4])
            raise CannotCheck(f"{self.name} holds several models, such as {listed}. Name one file.")
        return sets[0].checked()

    def weight_sets(self) -> list[WeightSet]:
        """Every set of weights, the main one first. A folder has one for each file or index."""
        if not self._sets:
            raise CannotCheck(
                f"This key's mark is read from weights, and {self.name} can only be queried. "
                "Give a safetensors or PyTorch file."
            )
        if self.base and self.base.weights is not None:
            self.base._sets[0].checked()
        for one in self._sets:
            one.base = self.base._sets if self.base else ()
        return self._sets

    def from_each_set(self, read: Callable[[WeightSet], list[Found]]) -> list[Found]:
        """What every set of weights gives. One that cannot be read leaves a doubt."""
        found, causes = [], []
        for one in self.weight_sets():
            try:
                found += read(one)
            except CannotCheck as error:
                causes.append(error)
        unread = [error for error in causes if not isinstance(error, OtherArchitecture)]
        if causes and not found:
            raise (unread or causes)[0]
        self._doubts += map(str, unread)
        return found

    def copies(
        self, reference: Reference, partial: bool = False, any_shape: bool = False
    ) -> list[Copy]:
        """Each model in the suspect, under the reference's names. Each is one try."""
        return self.from_each_set(lambda one: one.copies(reference, partial, any_shape))

    @property
    def changes(self) -> list[str]:
        """What the checks so far have found was done to its layers and tokens, in sentences."""
        if len(self._sets) == 1:
            return self._sets[0].changes
        return [f"{one.name}: {change}" for one in self._sets for change in one.changes]

    @property
    def is_adapter(self) -> bool:
        """Whether it is only a change to a base, which it needs in order to be a model."""
        return any(one.is_adapter for one in self._sets)

    def add_doubt(self, doubt: str) -> None:
        """Records a reason why a mark could have been missed."""
        self._doubts.append(doubt)

    def require_no_doubt(self) -> None:
        """Raises if a mark could have been missed, so that "not found" would be no answer."""
        if self._doubts:
            raise CannotCheck(
                f"No mark was found in {self.name}, but one may have been missed. {self._doubts[0]}"
            )

    @property
    def can_be_queried(self) -> bool:
        return self.queryable is not None

    def runnable(
        self, model: Model | None, shape: tuple[int, ...] | None = None, classes: int | None = None
    ) -> list[Queryable]:
        return [Function(module) for module in self.built(model, shape, classes)]

    def built(
        self, model: Model | None, shape: tuple[int, ...] | None, classes: int | None
    ) -> list[nn.Module]:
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
        main = self.weight_sets()[0].checked()
        built = build_model(given, shape, classes, main, recorded.get("width"))
        has_adapter = any(is_adapter(one.weights, {}) for one in self._sets)
        if self.base is None and has_adapter and Path(str(given)).is_dir():
            self.base = Suspect(str(given), from_checkpoint(built.state_dict()))
        modules: list[nn.Module] = []
        for copy in self.copies(float_shapes(built)):
            built = build_model(built) if modules else built
            load_weights(built, copy)
            modules.append(built)
        return modules
