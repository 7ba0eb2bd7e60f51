"""One file of weights, or an index with its shards: the models in it, and writing it anew."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.formats.files.checkpoint import tensors_in
from fedseal.formats.files.file_format import Metadata, Writer
from fedseal.formats.files.table import format_of
from fedseal.formats.folders import listed_shards
from fedseal.formats.names import without_wrappers
from fedseal.formats.writing.allowed import is_index
from fedseal.formats.writing.checkpoint_parts import arrays_in, is_array, sort_checkpoint
from fedseal.formats.writing.private import is_credential
from fedseal.models.weights import Weights


@dataclass(eq=False)
class Part:
    """One model in a file. A checkpoint may hold several, such as an average beside the last."""

    file: str
    """The file's path in the copy."""
    place: str
    """The model's key in a checkpoint, or "" for the file's other tensors."""
    tensors: Weights = field(default_factory=dict)
    """Under the names of the model's own state dictionary, without those of wrappers."""
    is_record: bool = False
    """Whether these are only arrays beside a checkpoint's models, such as an input's mean."""

    @property
    def label(self) -> str:
        place = "the arrays beside the model" if self.is_record else self.place
        return f"{self.file}: {place}" if place else self.file


class ModelFile:
    """The parts of a file, without its optimiser state and credentials, which `left_out` lists."""

    def __init__(self, path: Path, home: Path) -> None:
        """`home` is the folder that a copy stands for."""
        self.path, self.name = path, path.relative_to(home).as_posix()
        self.shards = listed_shards(path) if is_index(path.name) else [path]
        self.left_out: dict[str, str] = {}
        self._loaded: dict[Path, tuple[Writer, Any, Metadata]] = {}
        self._parts: dict[str, Part] = {}
        for shard in self.shards:
            self._read(shard)
        self.parts = [part for part in self._parts.values() if part.tensors]

    @torch.no_grad()
    def write(self, folder: Path, changed: Mapping[Part, Mapping[str, Tensor]]) -> None:
        """Writes the shards into a folder, with the changed tensors in their stored types."""
        replacements = {
            _identity(part.tensors[name]): tensor
            for part in self.parts
            for name, tensor in changed.get(part, {}).items()
        }
        for shard, (writer, content, metadata) in self._loaded.items():
            if writer.is_flat:
                content = {
                    name: _written(tensor, replacements.get(_identity(tensor), tensor))
                    for name, tensor in content.items()
                }
            else:
                content = _with_replacements(content, replacements)
            writer.save(content, metadata, folder / shard.name)

    def _read(self, shard: Path) -> None:
        writer = format_of(shard).writer
        if writer is None:
            raise FedsealError(
                f"fedseal cannot write a model in the form of {shard}. Give a state_dict() of "
                "floats as a safetensors or PyTorch file, or a Hugging Face folder, and convert "
                "the copy."
            )
        content, metadata = writer.load(shard)
        metadata = self._public_part(metadata, shard)
        found = sort_checkpoint(content)
        self._loaded[shard] = writer, found.content, metadata
        self.left_out |= found.left_out
        in_state_dicts = set()
        for place, state_dict in found.state_dicts.items():
            arrays = {str(name): value for name, value in state_dict.items() if is_array(value)}
            in_state_dicts |= set(map(id, arrays.values()))
            self._add(place, arrays)
        others = {p: a for p, a in arrays_in(found.content) if id(a) not in in_state_dicts}
        if not found.state_dicts:  # then `trace` will know them under these names
            others = _under_names_of_reading(found.content, others)
        self._add("", others)
        if found.state_dicts and "" not in found.state_dicts:
            self._parts[""].is_record = not any(name.endswith("weight") for name in others)

    def _public_part(self, metadata: Metadata, shard: Path) -> Metadata:
        if "outline" in json.loads(metadata.get("fedseal", "{}")):
            raise FedsealError(f"{shard} is a server's or a client's private state, not a model.")
        credentials = [name for name, value in metadata.items() if is_credential(name, value)]
        self.left_out |= dict.fromkeys(credentials, "a credential")
        return {name: value for name, value in metadata.items() if name not in credentials}

    def _add(self, place: str, arrays: Mapping[str, Any]) -> None:
        part = self._parts.setdefault(place, Part(self.name, place))
        for name, array in arrays.items():
            if (tensor := _as_tensor(array)) is not None:
                plain = without_wrappers(name)
                part.tensors[name if plain in part.tensors else plain] = tensor


def _under_names_of_reading(content: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """Reading drops a key such as "model" from the front of names, and numbers a bare list."""
    read = tensors_in(content)
    named = {}
    for place, array in arrays.items():
        spellings = (place, place.partition(".")[2], f"arr_{place}")
        known = [name for name in spellings if name in read and name not in named]
        named[known[0] if known else place] = array
    return named


def _as_tensor(array: Any) -> Tensor | None:
    """A tensor on the same memory, or None for what holds no real numbers."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array) if array.dtype.kind in "fi" else None
    return None if array.is_meta or array.is_complex() else array.detach()


def _identity(tensor: Tensor) -> object:
    """The same for each name of a tied tensor."""
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _written(stored: Tensor, values: Tensor) -> Tensor:
    return values.to(stored.dtype, copy=values is not stored).contiguous()


def _with_replacements(content: Any, replacements: Mapping[object, Tensor]) -> Any:
    """A copy in which each tensor has memory of its own, though tied tensors stay tied.

    PyTorch saves the whole storage of a view, and that may be a flat vector of unmarked weights.
    """
    fresh: dict[object, Tensor] = {}
    copies: dict[int, Any] = {}
    for _, array in arrays_in(content):
        if (tensor := _as_tensor(array)) is None:
            continue
        key = _identity(tensor) if tensor.layout == torch.strided else id(array)
        if key not in fresh or not tensor.numel():
            is_replaced = key in replacements
            fresh[key] = (
                replacements[key].to(tensor.dtype, copy=True) if is_replaced else tensor.clone()
            )
        if isinstance(array, np.ndarray):
            copies[id(array)] = fresh[key].numpy()
        elif isinstance(array, torch.nn.Parameter):
            copies[id(array)] = torch.nn.Parameter(fresh[key], array.requires_grad)
        else:
            copies[id(array)] = fresh[key]
    return copy.deepcopy(content, copies)
