"""One file of weights, or an index with its shards: the models in it, and writing it anew."""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.formats.files.checkpoint import MOST_BYTES_LOADED, tensors_in
from fedseal.formats.files.file_format import Metadata, Writer
from fedseal.formats.files.table import format_of
from fedseal.formats.folders import listed_shards
from fedseal.formats.lazy_weights import Entries, LazyTensor, is_dense
from fedseal.formats.names import without_wrappers
from fedseal.formats.writing.allowed import is_index
from fedseal.formats.writing.checkpoint_parts import arrays_in, is_array, sort_checkpoint
from fedseal.formats.writing.large_checkpoint import write_in_pieces
from fedseal.formats.writing.private import is_credential


@dataclass(eq=False)
class Part:
    """One model in a file. A checkpoint may hold several, such as an average beside the last."""

    file: str
    """The file's path in the copy."""
    place: str
    """The model's key in a checkpoint, or "" for the file's other tensors."""
    tensors: Entries = field(default_factory=dict)
    """Under the names of the model's own state dictionary, without those of wrappers.

    The names of a tied tensor share one entry. A sparse or quantised one states no type.
    """
    quantised: set[str] = field(default_factory=set)
    """The tensors that PyTorch itself holds as quantised."""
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
        self._entries: dict[object, LazyTensor] = {}
        self._parts: dict[str, Part] = {}
        for shard in self.shards:
            self._read(shard)
        self.parts = [part for part in self._parts.values() if part.tensors]

    @property
    def entries(self) -> list[LazyTensor]:
        """Each tensor that is written, once."""
        return list(self._entries.values())

    @torch.no_grad()
    def write(self, folder: Path, changed: Mapping[Part, Entries]) -> dict[Path, str]:
        """Writes the shards into a folder, with the changed tensors in their stored types.

        Returns the SHA-256 of those that could be hashed on the way, which saves reading them.
        """
        replacements = {
            part.tensors[name]: entry.as_type(part.tensors[name].dtype)
            for part in self.parts
            for name, entry in changed.get(part, {}).items()
        }

        def entry_of(tensor: Tensor) -> LazyTensor:
            stored = self._entries[_identity(tensor)]
            return replacements.get(stored, stored)

        hashes = {}
        for shard, (writer, content, metadata) in self._loaded.items():
            path = folder / shard.name
            if writer.is_flat:
                entries = {name: self._entries[_identity(t)] for name, t in content.items()}
                entries = {name: replacements.get(entry, entry) for name, entry in entries.items()}
                if sha256 := writer.save(entries, metadata, path):
                    hashes[path] = sha256
            elif _can_be_written_in_pieces(content):
                _write_large(content, entry_of, path)
            else:
                values = partial(_values_of, self._entries, replacements)
                writer.save(_with_new_arrays(content, values), metadata, path)
        return hashes

    def _read(self, shard: Path) -> None:
        writer = format_of(shard).writer
        if writer is None:
            raise FedsealError(
                f"fedseal cannot write a model in the form of {shard}. Give a state_dict() of "
                "floats as a safetensors or PyTorch file, or a Hugging Face folder, and convert "
                "the copy."
            )
        loaded = writer.load(shard)
        metadata = self._public_part(loaded.metadata, shard)
        found = sort_checkpoint(loaded.content)
        for _, array in arrays_in(found.content):
            if (tensor := _tensor_of(array)) is not None:
                entry = loaded.entry_of(tensor)
                entry = entry if is_dense(tensor) else replace(entry, dtype=None)
                self._entries.setdefault(_identity(tensor), entry)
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
            if (tensor := _tensor_of(array)) is not None and not tensor.is_complex():
                plain = without_wrappers(name)
                own = name if plain in part.tensors else plain
                part.tensors[own] = self._entries[_identity(tensor)]
                part.quantised |= {own} if tensor.is_quantized else set()


def _under_names_of_reading(content: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """Reading drops a key such as "model" from the front of names, and numbers a bare list."""
    read = tensors_in(content)
    named = {}
    for place, array in arrays.items():
        spellings = (place, place.partition(".")[2], f"arr_{place}")
        known = [name for name in spellings if name in read and name not in named]
        named[known[0] if known else place] = array
    return named


def _tensor_of(array: Any) -> Tensor | None:
    """A tensor on the same memory, or None for what holds no values that a tensor could."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array) if array.dtype.kind in "fi" else None
    return None if array.is_meta else array


def _identity(tensor: Tensor) -> object:
    """The same for each name of a tied tensor."""
    if tensor.layout != torch.strided:
        return id(tensor)
    place = tensor.untyped_storage().data_ptr(), tensor.storage_offset()
    return place, tensor.shape, tensor.stride(), tensor.dtype


def _values_of(
    entries: Mapping[object, LazyTensor], replacements: Mapping[LazyTensor, LazyTensor], array: Any
) -> Tensor:
    tensor = _tensor_of(array)
    assert tensor is not None
    if replacement := replacements.get(entries[_identity(tensor)]):
        return replacement.read().clone(memory_format=torch.contiguous_format)
    return tensor.detach().clone()


def _can_be_written_in_pieces(content: Any) -> bool:
    """Whether it is large, and has only tensors whose bytes are simply their values."""
    tensors = [array for _, array in arrays_in(content) if isinstance(array, Tensor)]
    if not all(type(t) in (Tensor, torch.nn.Parameter) and is_dense(t) for t in tensors):
        return False
    return sum(tensor.nbytes for tensor in tensors) > MOST_BYTES_LOADED


def _write_large(content: Any, entry_of: Callable[[Tensor], LazyTensor], path: Path) -> None:
    values: dict[int, LazyTensor] = {}

    def placeholder(array: Any) -> Tensor:
        if isinstance(array, np.ndarray):  # it lies in the pickle itself
            return entry_of(torch.from_numpy(array)).read().clone()
        empty = torch.empty(array.shape, dtype=array.dtype)  # untouched, it takes no memory
        if empty.numel():
            values[empty.data_ptr()] = entry_of(array)
        return empty

    write_in_pieces(_with_new_arrays(content, placeholder), values, path)


def _with_new_arrays(content: Any, new_for: Callable[[Any], Tensor]) -> Any:
    """A copy in which each tensor has memory of its own, though tied tensors stay tied.

    PyTorch saves the whole storage of a view, and that may be a flat vector of unmarked weights.
    """
    fresh: dict[object, Tensor] = {}
    copies: dict[int, Any] = {}
    for _, array in arrays_in(content):
        if (tensor := _tensor_of(array)) is None:
            continue
        key = _identity(tensor)
        if key not in fresh or not tensor.numel():
            fresh[key] = new_for(array)
        if isinstance(array, np.ndarray):
            copies[id(array)] = fresh[key].numpy()
        elif isinstance(array, torch.nn.Parameter):
            copies[id(array)] = torch.nn.Parameter(fresh[key], array.requires_grad)
        else:
            copies[id(array)] = fresh[key]
    return copy.deepcopy(content, copies)
