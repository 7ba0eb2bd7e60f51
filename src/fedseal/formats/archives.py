"""The weights in TorchScript, torch.export and NumPy archives. Their programs are never run."""

import json
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.checkpoints import Ignored
from fedseal.formats.lazy_weights import Entries, LazyTensor

_MAX_EXPANSION = 200
_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}
_EXPORTED_TYPES = {
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    13: torch.bfloat16,
}


def read_archive(path: Path) -> Entries | None:
    """None for an ordinary checkpoint, which is a zip archive too."""
    with ZipFile(path) as archive:
        names = archive.namelist()
        require_modest_expansion(path, sum(member.file_size for member in archive.infolist()))
        if names and all(name.endswith(".npy") for name in names):
            return dict(_numpy_arrays(path, archive))
        root = names[0].partition("/")[0] if names else ""
        if f"{root}/constants.pkl" in names:
            with archive.open(f"{root}/data.pkl") as pickled:
                return dict(_attributes(_ScriptUnpickler(pickled, path, root).load(), "", set()))
        if configs := [name for name in names if name.endswith("_weights_config.json")]:
            prefixes = ["", *(f"{Path(config).stem}." for config in configs[1:])]
            return {
                prefix + name: entry
                for prefix, config in zip(prefixes, configs)
                for name, entry in _exported_weights(path, archive, config)
            }
        if f"{root}/data.pkl" not in names:
            raise CannotCheck(f"{path} is not a weights file but another kind of zip archive.")
    return None


def is_one_model(names: list[str]) -> bool:
    """Whether these are the members of a zip archive that PyTorch or NumPy wrote."""
    root = names[0].partition("/")[0] if names else ""
    is_exported = any(name.endswith("_weights_config.json") for name in names)
    return is_exported or f"{root}/data.pkl" in names or all(n.endswith(".npy") for n in names)


def require_modest_expansion(path: Path, expanded: int) -> None:
    if expanded > max(_MAX_EXPANSION * path.stat().st_size, 64 << 20):
        raise CannotCheck(f"{path} expands to {expanded >> 20} MB, which no weights do.")


def _numpy_arrays(path: Path, archive: ZipFile) -> Iterator[tuple[str, LazyTensor]]:
    def read(member: str) -> Tensor:
        with np.load(path, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays[member])

    for member in archive.namelist():
        with archive.open(member) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0
            shape, _, dtype = (header if old else np.lib.format.read_array_header_2_0)(file)
        if dtype.kind == "O":
            raise CannotCheck(
                f"{path} holds Python objects that only running its code could load. "
                "Save the arrays themselves: np.savez(path, *arrays)."
            )
        if dtype.kind in "fiu":
            yield member[:-4], LazyTensor(shape, partial(read, member), dtype.kind != "f")


def _strided(path: Path, member: str, dtype: Any, offset: int, size: Any, stride: Any) -> Any:
    def read() -> Tensor:
        with ZipFile(path) as archive:
            values = torch.frombuffer(bytearray(archive.read(member)), dtype=dtype)
        if torch.Size(size).numel() > len(values):
            raise ValueError("its shape needs more values than the file holds")
        return values.as_strided(size, stride, offset)

    if not isinstance(dtype, torch.dtype) or 0 in size:
        return None
    return LazyTensor(tuple(map(int, size)), read, not dtype.is_floating_point)


class _ScriptUnpickler(pickle.Unpickler):
    """Reads a TorchScript module's attributes. It imports nothing that the file names."""

    def __init__(self, file: Any, path: Path, root: str) -> None:
        super().__init__(file)
        self._path, self._root = path, root

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, *layout: _strided(self._path, *storage, *layout[:3])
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


def _exported_weights(path: Path, archive: ZipFile, config: str) -> Iterator[tuple[str, Any]]:
    for name, stored in json.loads(archive.read(config))["config"].items():
        if stored["use_pickle"]:
            continue
        meta = stored["tensor_meta"]
        size, stride = ([n["as_int"] for n in meta[part]] for part in ("sizes", "strides"))
        member = f"{config.rpartition('/')[0]}/{stored['path_name']}"
        dtype, offset = _EXPORTED_TYPES.get(meta["dtype"]), meta["storage_offset"]["as_int"]
        if entry := _strided(path, member, dtype, offset, size, stride):
            yield name, entry
