"""Finding a reference's tensors in a suspect that names them differently. No secret is used."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.decoding import effective_name, with_parts
from fedseal.formats.lazy_weights import Entries, LazyWeights, have_same_values
from fedseal.formats.names import flat_name, modern_name, plain_name, suffixes
from fedseal.models.layout import Shapes
from fedseal.models.lora import adapter_of, adapters_in, is_kohya

Reference = Mapping[str, Tensor] | Mapping[str, Sequence[int]]
MAX_COPIES = 256
_UNNAMED = re.compile(r"(arr_)?\d+")
OFTEN_TIED = re.compile(
    r"(^|\.)(lm_head|embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|proj_out"
    r"|vocab_projector|(predictions|lm_head)\.decoder)\.weight$"
    r"|(^|\.)(predictions|lm_head)\.(decoder\.)?bias$"
)


class OtherArchitecture(CannotCheck):
    """The weights lack the reference's tensors. Beside weights that have them, that is no doubt."""


class Copy(LazyWeights):
    """One model in a suspect, under the names of a reference."""

    def __init__(self, everything: Entries, wanted: Shapes, any_shape: bool) -> None:
        found = {name: everything[name] for name in wanted if name in everything}
        super().__init__({n: e for n, e in found.items() if any_shape or e.shape == wanted[n]})
        self.absent = tuple(name for name in wanted if name not in self)
        """The reference's tensors that are missing, or have another shape."""
        self.everything = LazyWeights(everything)
        """All the tensors of this model, whether the reference has them or not."""


def shapes_of(reference: Reference) -> Shapes:
    if isinstance(reference, LazyWeights):
        return reference.shapes
    return {name: tuple(getattr(value, "shape", value)) for name, value in reference.items()}


def find_copies(
    weights: Mapping[str, Tensor],
    reference: Reference,
    *,
    partial: bool = False,
    any_shape: bool = False,
    subject: str = "suspect",
) -> list[Copy]:
    """Each model in the weights that has all the reference's tensors, or with `partial` some.

    A checkpoint may hold several, for instance an average beside the last, and each is one try.
    """
    entries, wanted = LazyWeights.of(weights).entries, shapes_of(reference)
    if all(map(_UNNAMED.fullmatch, entries)) and not wanted.keys() & entries.keys():
        models = _by_position(entries, wanted, subject)
    else:
        sought = wanted | {effective_name(name): shape for name, shape in wanted.items()}
        spellings = [plain_name, modern_name]
        if any(map(is_kohya, [*entries, *wanted])):
            spellings.append(flat_name)
        spelled = (
            list(itertools.islice(_by_name(entries, sought, spell), MAX_COPIES + 1))
            for spell in spellings
        )
        models = max(
            spelled, key=lambda each: max((len(wanted.keys() & m) for m in each), default=0)
        )
    if len(models) > MAX_COPIES:
        raise CannotCheck(f"The {subject} holds over {MAX_COPIES} models. Save them apart.")
    models = [with_parts(_with_ties(model, reference, wanted), wanted) for model in models]
    found = [Copy(model, wanted, any_shape) for model in models]
    best = max(found, key=len, default=Copy({}, wanted, any_shape))
    if not best.absent or (partial and best):
        return [
            copy for copy in found if not copy.absent or (partial and 2 * len(copy) > len(best))
        ]
    name = best.absent[0]
    if name not in best.everything:
        raise OtherArchitecture(
            f"The {subject} has no tensor named {name}. It is another architecture, or its "
            "layers were removed or renamed."
        )
    raise OtherArchitecture(
        f"The {subject}'s {name} has shape {best.everything.shapes[name]}, and {wanted[name]} was "
        "expected. It is another architecture, or units were cut away: then give your own uncut "
        "copy as the reference."
    )


def _by_name(
    entries: Entries, wanted: Shapes, spell: Callable[[str, bool], str]
) -> Iterator[Entries]:
    keep = len(adapters_in(wanted)) > 1  # only their names tell such a reference's adapters apart
    own_name = {spell(name, keep): name for name in wanted}
    for adapter in ([] if keep else adapters_in(entries)) or [""]:
        plain: Entries = {}
        for name, entry in entries.items():
            if keep or adapter_of(name) in (None, adapter):
                simple = spell(name, keep)
                plain[name if simple in plain and not adapter_of(name) else simple] = entry
        dropped, prefixes = _prefixes(list(own_name), list(plain))
        for prefix in prefixes:
            model = _moved(plain, prefix, dropped, own_name)
            yield {own_name.get(name, name): entry for name, entry in model.items()}


def _prefixes(wanted: list[str], present: list[str]) -> tuple[str, list[str]]:
    """The reference's prefix that the suspect lacks, and each that the suspect has in its place."""
    in_front = defaultdict(list)
    for name in present:
        for prefix, rest in suffixes(name):
            in_front[rest].append(prefix)
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for name in wanted:
        for dropped, rest in suffixes(name):
            if dropped and ("." not in rest or _is_numbered(dropped)):
                break
            votes[dropped].update(in_front.get(rest, ()))
    for dropped, counts in votes.items():
        for prefix in [prefix for prefix in counts if dropped and not dropped.endswith(prefix)]:
            # One layer under another prefix is more likely another layer of the same name.
            if counts[prefix] < 3 or _is_numbered(prefix):
                del counts[prefix]
    best = max(votes, key=lambda p: (max(votes[p].values(), default=0), -len(p)), default="")
    most = max(votes[best].values(), default=0)
    return best, sorted((prefix for prefix, n in votes[best].items() if 2 * n > most), key=len)


def _is_numbered(prefix: str) -> bool:
    return any(part.isdigit() for part in prefix.split("."))


def _moved(entries: Entries, prefix: str, dropped: str, wanted: Container[str]) -> Entries:
    """The tensors under one prefix, put under another. A head beside them moves along."""
    old, new = ([cut for cut, _ in suffixes(text)][::-1] for text in (prefix, dropped))
    moved: Entries = {}
    for name, entry in entries.items():
        places = [
            start + name.removeprefix(above)
            for start, above in zip(new, old + [""] * len(new))
            if name.startswith(above)
        ]
        place = next((place for place in places if place in wanted), places[0] if places else None)
        if place and (name.startswith(prefix) or (place in wanted and place not in moved)):
            moved[place] = entry
    return moved


def _with_ties(model: Entries, reference: Reference, wanted: Shapes) -> Entries:
    """Gives a tied tensor that was saved once its other names too."""
    for name in [name for name in wanted if name not in model and OFTEN_TIED.search(name)]:
        for other in [other for other, entry in model.items() if entry.shape == wanted[name]]:
            if OFTEN_TIED.search(other) and (other not in wanted or _same(reference, name, other)):
                model[name] = model[other]
                break
    return model


def _same(reference: Reference, name: str, other: str) -> bool:
    if isinstance(reference, LazyWeights):
        return have_same_values(reference.entries[name], reference.entries[other])
    first, second = reference[name], reference[other]
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)


def _by_position(entries: Entries, wanted: Shapes, subject: str) -> list[Entries]:
    """Flower saves arrays in the model's order, without names."""
    arrays = [entries[n] for n in sorted(entries, key=lambda n: int(n.removeprefix("arr_")))]
    if [array.shape for array in arrays] == list(wanted.values()):
        return [dict(zip(wanted, arrays))]
    groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, shape in wanted.items():
        groups[shape].append(name)
    alike = {shape: [array for array in arrays if array.shape == shape] for shape in groups}
    groups = {shape: names for shape, names in groups.items() if len(alike[shape]) >= len(names)}
    if math.prod(math.perm(len(alike[s]), len(names)) for s, names in groups.items()) > MAX_COPIES:
        raise CannotCheck(
            f"The {subject}'s arrays have no names, and too many have the same shape. Give the "
            "architecture with --model, or save them under the names of its state_dict()."
        )
    choices = [itertools.permutations(alike[shape], len(names)) for shape, names in groups.items()]
    names = list(itertools.chain(*groups.values()))
    return [dict(zip(names, itertools.chain(*chosen))) for chosen in itertools.product(*choices)]
