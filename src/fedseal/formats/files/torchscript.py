"""The weights in a TorchScript archive. Its program is never run."""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from fedseal.formats.files.archives import strided_member
from fedseal.formats.files.checkpoint import Ignored
from fedseal.formats.files.file_format import FileFormat, Header, root_of
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.stored_model import StoredModel

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}


def _recognises(header: Header) -> bool:
    return header.has_member("constants.pkl") and header.has_member("data.pkl")


def _read(path: Path) -> StoredModel:
    with ZipFile(path) as archive:
        root = root_of(archive.namelist())
        with archive.open(f"{root}/data.pkl") as pickled:
            module = _ScriptUnpickler(pickled, path, root).load()
    return StoredModel(dict(_attributes(module, "", set())), [path])


class _ScriptUnpickler(pickle.Unpickler):
    """Reads a TorchScript module's attributes. It imports nothing that the file names."""

    def __init__(self, file: Any, path: Path, root: str) -> None:
        super().__init__(file)
        self._path, self._root = path, root

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, *layout: strided_member(self._path, *storage, *layout[:3])
        if name == "OrderedDict":
            return OrderedDict
        return _STORAGES.get(name) or type("Attributes", (Ignored,), {})

    def persistent_load(self, saved: Any) -> Any:
        return f"{self._root}/data/{saved[2]}", saved[1]


def _attributes(module: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, LazyTensor]]:
    if isinstance(getattr(module, "state", None), dict) and id(module) not in seen:
        seen.add(id(module))
        for name, value in module.state.items():
            if isinstance(value, LazyTensor):
                yield f"{prefix}{name}", value
            else:
                yield from _attributes(value, f"{prefix}{name}.", seen)


TORCHSCRIPT = FileFormat("PyTorch", (".pt",), _recognises, _read)
