"""GGUF files, whole or split, under the names and in the layout that transformers saves."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck, needs_extra
from fedseal.formats.files.file_format import FileFormat, Header
from fedseal.formats.files.gguf_header import MAGIC, GgufHeader, StoredTensor
from fedseal.formats.files.gguf_names import as_in_transformers, heads_in
from fedseal.formats.files.ranges import LocalFile, RangedFile
from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.limits import require_few_tensors
from fedseal.formats.stored_model import StoredModel

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PLAIN_TYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_VALUES_AT_ONCE = 1 << 18


def split_names(name: str) -> list[str]:
    """The names of all the files that llama.cpp wrote with this one, in order."""
    if not (split := _SPLIT.fullmatch(name)) or not int(split[2]):
        return [name]
    return [f"{split[1]}-{n:05}-of-{split[2]}{split[3]}" for n in range(1, int(split[2]) + 1)]


def read_gguf(parts: Sequence[RangedFile]) -> StoredModel:
    """Reads the headers of one model's files, in order. Tensors are read by ranges, when asked."""
    stored: Entries = {}
    settings: dict[str, Any] = {}
    for place, file in enumerate(parts):
        header = GgufHeader(file)
        _require_place(header, place, len(parts))
        settings = settings or header.settings
        for tensor in header.tensors:
            if tensor.name in stored:
                raise CannotCheck(f"{file.name} is damaged: it holds {tensor.name!r} twice.")
            stored[tensor.name] = _entry(file, header.data_start, tensor)
        require_few_tensors(len(stored))
    if len(parts) > 1 and settings.get("split.tensors.count") != len(stored):
        raise CannotCheck(f"{parts[0].name} and the files after it are not parts of one model.")
    model = StoredModel(as_in_transformers(stored, settings), config=heads_in(settings))
    if settings.get("adapter.type") == "lora":
        # llama.cpp takes an alpha of zero for a scale of one.
        model.adapter_config = {"lora_alpha": settings.get("adapter.lora.alpha") or "rank"}
    return model


def _require_place(header: GgufHeader, place: int, count: int) -> None:
    stated = header.settings.get("split.no", 0), header.settings.get("split.count") or 1
    if stated != (place, count):
        raise CannotCheck(
            f"{header.file.name} is one of the {stated[1]!r:.9} files of a split GGUF model, and "
            "its name does not say which. Put them into one folder, named as "
            "model-00001-of-00003.gguf is."
        )


def _entry(file: RangedFile, data_start: int, tensor: StoredTensor) -> LazyTensor:
    plain = _PLAIN_TYPES.get(tensor.kind.name)

    def read_blocks(start: int, stop: int) -> Tensor:
        offset = data_start + tensor.offset + start * tensor.block_bytes
        content = bytearray(file.read(offset, (stop - start) * tensor.block_bytes))
        blocks = np.frombuffer(content, np.uint8).reshape(-1, tensor.block_bytes)
        if plain:
            return torch.from_numpy(blocks).view(plain)
        values = torch.empty(len(blocks), tensor.block_values, dtype=torch.float32)
        step = _VALUES_AT_ONCE // tensor.block_values
        for first in range(0, len(blocks), step):
            some = _dequantised(file, tensor, blocks[first : first + step])
            values[first : first + step] = some.view(-1, tensor.block_values)
        return values

    dtype = plain or torch.float32
    return LazyTensor.from_rows(tensor.shape, read_blocks, tensor.block_values, dtype)


def _dequantised(file: RangedFile, tensor: StoredTensor, blocks: np.ndarray) -> Tensor:
    gguf = needs_extra("gguf")
    try:
        # As one row, because the library takes only 16 rows at a time. Damage shows later as NaN.
        with np.errstate(all="ignore"):
            return torch.from_numpy(gguf.dequantize(blocks.reshape(1, -1), tensor.kind))
    except NotImplementedError:
        raise CannotCheck(
            f"{file.name} has tensors of the type {tensor.kind.name}, which the gguf package does "
            "not decode. Convert it with `llama-quantize --allow-requantize FILE OUT F16`."
        ) from None


def _recognises(header: Header) -> bool:
    return header.start.startswith(MAGIC)


def _read(path: Path) -> StoredModel:
    files = [path.with_name(name) for name in split_names(path.name)]
    if missing := next((file for file in files if not file.is_file()), None):
        raise CannotCheck(f"{path} is a part of a split model, and {missing.name} is missing.")
    model = read_gguf([LocalFile(file) for file in files])
    model.files = files
    return model


GGUF = FileFormat("GGUF", (".gguf",), _recognises, _read, holds_its_settings=True)
