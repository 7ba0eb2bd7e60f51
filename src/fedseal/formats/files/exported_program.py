"""The weights in an archive of torch.export. Its programs are never run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from fedseal.formats.files.file_format import FileFormat, Header
from fedseal.formats.files.pickled_tensors import storage_in, strided
from fedseal.formats.stored_model import MAX_SETTINGS_BYTES, StoredModel, settings_in

_EXPORTED_TYPES = {
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    13: torch.bfloat16,
}


def _configs_among(members: list[str]) -> list[str]:
    """There is one for each program."""
    return [name for name in members if name.endswith("_weights_config.json")]


def _recognises(header: Header) -> bool:
    return bool(_configs_among(header.members))


def _read(path: Path) -> StoredModel:
    entries = {}
    with ZipFile(path) as archive:
        for number, config in enumerate(_configs_among(archive.namelist())):
            prefix = f"{Path(config).stem}." if number else ""
            for name, entry in _weights(path, archive, config):
                entries[prefix + name] = entry
    return StoredModel(entries, [path])


def _weights(path: Path, archive: ZipFile, config: str) -> Iterator[tuple[str, Any]]:
    with archive.open(config) as file:
        listed = settings_in(file.read(MAX_SETTINGS_BYTES), path)
    for name, stored in listed["config"].items():
        if stored["use_pickle"]:
            continue
        meta = stored["tensor_meta"]
        size, stride = ([n["as_int"] for n in meta[part]] for part in ("sizes", "strides"))
        member = f"{config.rpartition('/')[0]}/{stored['path_name']}"
        dtype, offset = _EXPORTED_TYPES.get(meta["dtype"]), meta["storage_offset"]["as_int"]
        storage = storage_in(path, archive.getinfo(member), dtype) if dtype else None
        if storage and (entry := strided(storage, offset, size, stride)):
            yield name, entry


EXPORTED_PROGRAM = FileFormat("PyTorch", (".pt2",), _recognises, _read)
