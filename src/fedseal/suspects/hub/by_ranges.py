"""Opening a model on the Hub from its headers alone. Its values are fetched as they are read."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedseal.errors import CannotCheck
from fedseal.formats.files.gguf_file import read_gguf
from fedseal.formats.files.ranges import RangedFile, require_within, values_at
from fedseal.formats.files.safetensors_file import DTYPES
from fedseal.formats.folders import CONFIG, INDEX
from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.limits import require_plausible
from fedseal.formats.stored_model import StoredModel, settings_in
from fedseal.suspects.hub.client import NotByRanges
from fedseal.suspects.hub.repository import Allowance, Repository, beside

_LENGTH_BYTES = 8
_USUAL_HEADER_BYTES = 32 << 10


def read_by_ranges(
    repository: Repository, files: Sequence[str], allowance: Allowance
) -> StoredModel:
    """One model's files, of which no more than the allowance will ever be fetched.

    Raises:
        NotByRanges: If the model can only be downloaded.
    """
    names = [name for name in repository.parts_of(files[0]) if not name.endswith(INDEX)]
    parts = [repository.file(name, allowance) for name in names]
    if all(name.lower().endswith(".gguf") for name in names):
        model = read_gguf(parts)
    elif all(name.lower().endswith(".safetensors") for name in names):
        model = StoredModel(_joined(parts), config=repository.settings(beside(files[0], CONFIG)))
    else:
        raise NotByRanges(f"{repository.at(files[0])} is not safetensors or GGUF.")
    require_plausible(parts[0].name, model, repository.size_of(names))
    return replace(model, is_remote=True)


def _joined(shards: Sequence[RangedFile]) -> Entries:
    entries: Entries = {}
    for shard in shards:
        own = _safetensors_entries(shard)
        if own.keys() & entries.keys():
            raise NotByRanges(f"{shard.name} repeats a tensor of another shard.")
        entries |= own
    return entries


def _safetensors_entries(file: RangedFile) -> Entries:
    """The library checks only a file on disk, so each entry is checked here."""
    start = file.read(0, min(_USUAL_HEADER_BYTES, file.size))
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    text = file.read(_LENGTH_BYTES, length)
    entries = {}
    try:
        for name, stored in sorted(settings_in(text, file.name).items()):
            if name == "__metadata__":
                continue
            if (dtype := DTYPES.get(stored["dtype"])) is None:
                raise NotByRanges(f"{file.name} has a type that is not read by ranges.")
            shape, (first, end) = tuple(stored["shape"]), stored["data_offsets"]
            if not all(isinstance(n, int) and n >= 0 for n in (first, end, *shape)):
                raise ValueError
            if end - first != math.prod(shape) * dtype.itemsize:
                raise ValueError
            offset = _LENGTH_BYTES + length + first
            require_within(file, offset, end - first)
            entries[name] = LazyTensor.from_ranges(shape, values_at(file, offset, dtype), dtype)
    except (ValueError, TypeError, KeyError):
        raise CannotCheck(f"{file.name} is truncated or damaged: its header is wrong.") from None
    return entries
