"""The ways in which a suspect's weights can be set against the unmarked models. Each is one try."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.fingerprints.factors import factors_of
from fedseal.fingerprints.partial_alignment import aligned_in_part, can_be_aligned_whole, cut_to
from fedseal.fingerprints.resemblance import resemblance_of
from fedseal.fingerprints.residuals import Residual, Sample, Unmarked, residuals_of
from fedseal.fingerprints.sampling import Sampling
from fedseal.formats.lazy_weights import Entries, LazyWeights
from fedseal.formats.lora import adapted_names
from fedseal.formats.matching import OtherArchitecture, shapes_of
from fedseal.formats.parts import parts_in
from fedseal.formats.weight_set import WeightSet
from fedseal.models.layout import Shapes
from fedseal.models.lora import lora_pairs
from fedseal.suspects.alignment import Alignment, undisguised
from fedseal.suspects.alignment.naming import RENAMED
from fedseal.suspects.alignment.rounds import aligned_to_nearest
from fedseal.suspects.opening import open_suspect
from fedseal.suspects.suspect import Suspect


@dataclass
class Readings:
    """Each way to read a suspect, and what stood in the way of others."""

    each: list[Callable[[Sample], Iterator[Residual]]] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """For each reading, the name of the set of weights that it reads."""
    undone: list[str] = field(default_factory=list)
    """The disguises that were undone."""
    gaps: list[str] = field(default_factory=list)
    """Why a fingerprint could be missed. If none is found, the first of these is the answer."""
    limits: list[str] = field(default_factory=list)
    """What the model's size left unchecked, in a suspect that was mostly recognised."""


def readings_of(
    suspect: Suspect, models: Sequence[Unmarked], sampling: Sampling | None = None
) -> Readings:
    """Every set of weights in the suspect, against every part of the models that it may be."""
    families = _families(models)
    readers = [
        _Reader(suspect, one, family, sampling)
        for one in suspect.weight_sets()
        for family in families
    ]
    found = Readings()
    for reader in readers:
        found.each += reader.found.each
        found.places += [reader.place] * len(reader.found.each)
        found.undone += [words for words in reader.found.undone if words not in found.undone]
        found.gaps += reader.found.gaps
        found.limits += [words for words in reader.found.limits if words not in found.limits]
    # Beside a model of the family, another architecture is no gap: a pipeline has several.
    if not any(reader.is_of_the_family for reader in readers):
        nearest = max(readers, key=lambda reader: len(reader.found.each))
        found.gaps += nearest.mismatches
    if not found.each:
        raise CannotCheck(found.gaps[0])
    found.gaps = list(dict.fromkeys(found.gaps))
    return found


def _families(models: Sequence[Unmarked]) -> list[list[Unmarked]]:
    """Models that have a matrix in common. One folder may serve several architectures."""
    families: list[tuple[set[object], list[Unmarked]]] = []
    for model in models:
        layers: set[object] = {(name, model.lazy.shapes[name]) for name in model.marking.scales}
        if not any(layers & known for known, _ in families):
            families.append((layers, []))
        known, members = next(family for family in families if layers & family[0])
        known |= layers
        members.append(model)
    return [members for _, members in families]


class _Reader:
    """The readings of one set of weights against one family of models."""

    def __init__(
        self,
        suspect: Suspect,
        weights: WeightSet,
        models: list[Unmarked],
        sampling: Sampling | None,
    ) -> None:
        self.found, self.mismatches, self.is_of_the_family = Readings(), list[str](), False
        self.place = weights.name
        self._set, self._base, self._models = weights, suspect.base, models
        self._marked = {name for model in models for name in model.marking.scales}
        is_large = sampling and sampling.applies_to(max(model.lazy.size for model in models))
        self._sampling = sampling if is_large else None
        self._seen: list[Entries] = []
        forms: dict[object, list[LazyWeights]] = defaultdict(list)
        for model in models:
            forms[frozenset(model.lazy.shapes.items())].append(model.lazy)
        pairs = dict.fromkeys(pair for rounds in forms.values() for pair in lora_pairs(rounds[-1]))
        self._pairs = [pair for pair in pairs if {pair.a, pair.b} & self._marked]
        try:
            weights.checked()
        except CannotCheck as error:
            self.found.gaps.append(str(error))
            return
        for rounds in forms.values():
            if self._pairs and lora_pairs(rounds[-1]):
                self._read_adapter(rounds[-1])
            else:
                self._read_whole(rounds)
        self.is_of_the_family &= bool(self.found.each)
        if not self.is_of_the_family and not (self.mismatches or self.found.gaps):
            seen = {name for entries in self._seen for name in entries}
            self.mismatches.append(
                f"{weights.name} lacks most of the fingerprinted weights, such as "
                f"{min(self._marked - seen or self._marked)}, or has them in another shape. It is "
                "another architecture."
            )

    def _add(self, entries: Entries) -> None:
        """A reading that is only a piece of an earlier one is left out."""
        own = {name: entry for name, entry in entries.items() if name in self._marked}
        if own and not any(own.items() <= earlier.items() for earlier in self._seen):
            self._seen.append(own)
            self._add_reading(LazyWeights(entries))

    def _add_reading(self, weights: Mapping[str, Tensor]) -> None:
        reading = partial(residuals_of, weights, self._models, sampling=self._sampling)
        self.found.each.append(reading)

    def _note(self, error: CannotCheck) -> None:
        is_mismatch = isinstance(error, OtherArchitecture)
        (self.mismatches if is_mismatch else self.found.gaps).append(str(error))

    def _read_whole(self, rounds: list[LazyWeights]) -> None:
        reference, models = rounds[-1], [self._set.weights]
        with suppress(CannotCheck):  # asking for its copies gives the cause
            models = self._set.merged()
        matrices = _matrices(shapes_of(reference))
        parts = [parts_in(_matrices(model.shapes), matrices) for model in models]
        self.is_of_the_family |= any(each.are_most_of_it for each in parts)
        named: list[Entries] = []
        prefixes = dict.fromkeys(prefix for each in parts for prefix in each.prefixes)
        for prefix in prefixes:
            try:
                copies = self._set.copies(reference.under(prefix), partial=True)
            except CannotCheck as error:
                self._note(error)
                continue
            for copy in copies:
                entries = _prefixed(prefix, copy.entries)
                if not any(entries.items() <= earlier.items() for earlier in named):
                    named.append(entries)
                    self._add(entries)
                    own = [name for name in reference if name.startswith(prefix)]
                    whole = _prefixed(prefix, copy.everything.entries)
                    self._align(whole, rounds, own, may_be_renamed=len(prefixes) > 1)
        marked = {
            name: shape for name, shape in shapes_of(reference).items() if name in self._marked
        }
        for entries in named:
            self.is_of_the_family |= _has_most_of(
                marked, (marked[n] for n in entries if n in marked)
            )
        for model in models:
            self._read_what_names_leave(model, rounds, named)

    def _read_what_names_leave(
        self, model: LazyWeights, rounds: list[LazyWeights], named: list[Entries]
    ) -> None:
        """A model may be renamed, and an EMA is often kept as a list or under names of its own."""
        shapes = shapes_of(rounds[-1])
        if not any(self._marked & entries.keys() for entries in named):
            self._align(model.entries, rounds, list(shapes))
            return
        used = {entry for entries in named for entry in entries.values()}
        unused = {name: entry for name, entry in model.entries.items() if entry not in used}
        found = _matrices(LazyWeights(named[0]).shapes)
        # A merged model is made anew each time, so only the weights as stored can be left over.
        if model is self._set.weights and _has_most_of(found, (e.shape for e in unused.values())):
            self._align(unused, rounds, list(named[0]), may_be_renamed=True)
        lacking = [name for name in shapes if not any(name in entries for entries in named)]
        if _has_most_of(found, (shapes[name] for name in lacking)):
            self._align(named[0], rounds, lacking, may_be_renamed=True)

    def _align(
        self,
        entries: Entries,
        rounds: list[LazyWeights],
        names: list[str],
        may_be_renamed: bool = False,
    ) -> None:
        suspect, references = LazyWeights(entries), [weights.only(names) for weights in rounds]
        if self._sampling and self._is_read_in_part(suspect, references, may_be_renamed):
            return
        alignment = aligned_to_nearest(suspect, references)
        if alignment.is_changed and self._marked & alignment.weights.keys():
            self._add(LazyWeights.of(alignment.weights).entries)
            self._note_disguises(alignment, may_be_renamed)
            self.is_of_the_family = True

    def _is_read_in_part(
        self, suspect: LazyWeights, references: list[LazyWeights], may_be_renamed: bool
    ) -> bool:
        """Deals with a large model's disguise, unless it has one and can be aligned whole."""
        assert self._sampling
        marked = {n: shape for n, shape in references[-1].shapes.items() if n in self._marked}
        probes = self._sampling.probes(marked)
        seen = resemblance_of(suspect, references, probes)
        if seen.is_plain or can_be_aligned_whole(references[-1], self._sampling):
            return seen.is_plain
        if seen.moved:
            self._add(seen.in_place | seen.moved)
            self.found.undone += [] if may_be_renamed else [RENAMED]
            self.is_of_the_family = True
        if seen.unrecognised:
            part = aligned_in_part(suspect, references, self._sampling.aligned_shapes(marked))
            if part.alignment.is_changed:
                models = [
                    Unmarked(cut_to(m.lazy, part.shapes), m.marking)
                    for m in self._alike(references)
                ]
                self.found.each.append(partial(residuals_of, part.alignment.weights, models))
                self._note_disguises(part.alignment, may_be_renamed)
                self.is_of_the_family = True
            is_hidden = 2 * len(seen.unrecognised) > len(probes) and not part.found_most
            (self.found.gaps if is_hidden else self.found.limits).append(
                f"{len(seen.unrecognised)} of {len(probes)} tensors that were looked at in "
                f"{self._set.name} are unlike the unmarked model's. At this size, a disguise was "
                f"sought on only {len(part.shapes)} matrices. It may be another model, or have a "
                "disguise that was missed: trace it by queries."
            )
        return True

    def _alike(self, references: list[LazyWeights]) -> list[Unmarked]:
        wanted = references[-1].shapes.items()
        return [model for model in self._models if wanted <= model.lazy.shapes.items()]

    def _note_disguises(self, alignment: Alignment, may_be_renamed: bool = False) -> None:
        self.found.undone += [
            words for words in alignment.undone if not (may_be_renamed and words == RENAMED)
        ]

    def _read_adapter(self, reference: LazyWeights) -> None:
        parts = parts_in(
            adapted_names(self._set.weights), adapted_names(reference, only_pairs=True)
        )
        for prefix in parts.prefixes:
            own = reference.under(prefix)
            with suppress(CannotCheck):  # its updates are read below, under any names and ranks
                for copy in self._set.copies(own, partial=True):
                    self._add(_prefixed(prefix, copy.entries))
            for update in self._updates(own):
                named = LazyWeights(_prefixed(prefix, update.entries))
                factors = factors_of(named, self._pairs, self._models)
                self._add_reading(factors)
                self.is_of_the_family = True

    def _updates(self, reference: Mapping[str, Tensor]) -> list[LazyWeights]:
        updates, cause = [], None
        try:
            updates = self._set.lora_updates(reference)
        except CannotCheck as error:
            cause = error
        for base in () if lora_pairs(self._set.weights) else self._set.base:
            alignment = undisguised(self._set.weights, base.weights)
            if alignment.is_changed:
                put_back = open_suspect(LazyWeights.of(alignment.weights), base=self._base)
                with suppress(CannotCheck):  # the adapted layers may not be among those put back
                    updates += put_back.weight_sets()[0].lora_updates(reference)
                    self._note_disguises(alignment)
                    break
        if cause and not updates:
            self._note(cause)
        return updates


def _matrices(shapes: Shapes) -> Shapes:
    return {name: shape for name, shape in shapes.items() if len(shape) > 1}


def _prefixed(prefix: str, entries: Entries) -> Entries:
    return {prefix + name: entry for name, entry in entries.items()}


def _has_most_of(wanted: Shapes, present: Iterable[tuple[int, ...]]) -> bool:
    """Whether tensors of these shapes could hold over half of the wanted values."""
    shared = Counter(wanted.values()) & Counter(present)
    return 2 * sum(map(math.prod, shared.elements())) > sum(map(math.prod, wanted.values()))
