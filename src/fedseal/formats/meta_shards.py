"""Meta's consolidated.NN.pth files, each of which holds a slice of every matrix."""

import re
from pathlib import Path

from fedseal.errors import CannotCheck
from fedseal.formats.files.table import read_file
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.rearranging import end_to_end, side_by_side
from fedseal.formats.stored_model import StoredModel

_SHARD = re.compile(r"consolidated\.\d\d\.pth")
_CUT_BY_COLUMNS = (".wo.weight", ".w2.weight")


def is_meta_shard(file: Path) -> bool:
    return bool(_SHARD.fullmatch(file.name))


def read_meta_shards(file: Path) -> StoredModel:
    """The model that this file and those beside it make up."""
    files = sorted(filter(is_meta_shard, file.parent.glob("consolidated.*.pth"))) or [file]
    shards = [read_file(shard).entries for shard in files]
    shapes = [{name: entry.shape for name, entry in shard.items()} for shard in shards]
    for place, shard in enumerate(files):
        if shard.name != (expected := f"consolidated.{place:02}.pth"):
            raise CannotCheck(f"{file} is a shard of a model, and {expected} is missing.")
        if shapes[place] != shapes[0]:
            raise CannotCheck(f"{files[0]} and {shard.name} are not shards of one model.")
    width = shapes[0].get("norm.weight")
    joined = {name: _joined(name, [shard[name] for shard in shards], width) for name in shards[0]}
    return StoredModel(joined, files)


def _joined(name: str, slices: list[LazyTensor], width: tuple[int, ...] | None) -> LazyTensor:
    shape = slices[0].shape
    if len(slices) == 1 or len(shape) != 2:  # each shard has every norm
        return slices[0]
    # Llama 3 cuts its embedding by tokens, and the earlier ones by columns.
    if name.endswith(_CUT_BY_COLUMNS) or (name == "tok_embeddings.weight" and shape[1:] != width):
        return side_by_side(slices)
    return end_to_end(slices, (len(slices) * shape[0], shape[1]))
