"""PyTorch checkpoints: loading one without running code, and finding the tensors in it."""

import pickle
import pkgutil
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.files.file_format import FileFormat, Header, Loaded, Metadata, Writer
from fedseal.formats.files.mapped_storages import MappedStorages
from fedseal.formats.files.pickled_tensors import as_array, load_archive, load_stream
from fedseal.formats.files.pickles import Instance
from fedseal.formats.lazy_weights import LazyTensor, in_memory
from fedseal.formats.limits import MAX_NAME_LENGTH, MAX_TENSORS
from fedseal.formats.stored_model import StoredModel, damaged

_PICKLED_MAGIC_NUMBER = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # opens files from before torch 1.6
_USUAL_HOMES = ("state_dict", "model_state_dict", "model", "net", "network", "module", "weights")
_MAX_DEPTH = 32
MOST_BYTES_LOADED = 16 << 20
_PACKED = "._packed_params._packed_params"  # torch's quantised Linear

# What a checkpoint that is copied may keep beside the weights: options, scores, paths and dates.
_RECORDS = [
    f"{module}.{name}"
    for module, names in {
        "argparse": "Namespace",
        "types": "SimpleNamespace",
        "numpy": "dtype ndarray",
        "numpy.core.multiarray": "scalar _reconstruct",
        "numpy._core.multiarray": "scalar _reconstruct",
        "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
        "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "uuid": "UUID",
        "torch.torch_version": "TorchVersion",
        "builtins": "range slice frozenset",
    }.items()
    for name in names.split()
]


def load_own(path: Path, storages: Any = None) -> Any:
    """This is for the user's own file, since NumPy's classes are unsafe with a stranger's."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            mapped = file.peek(2).startswith(b"PK") and bool(storages)
            with torch.serialization.safe_globals(_real_records()):
                return torch.load(
                    path if mapped else file, storages or "cpu", weights_only=True, mmap=mapped
                )
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]{1,100})", str(error))
        raise CannotCheck(
            f"{path} holds Python objects{f' ({named[1]})' if named else ''} that fedseal cannot "
            "write into a copy. Where you train the model, save its state_dict(), best as "
            "safetensors."
        ) from None
    except Exception as error:  # a damaged archive fails in many ways
        raise damaged(path, error) from None


def _real_records() -> list[Any]:
    found: list[Any] = [getattr(np.dtypes, name) for name in np.dtypes.__all__]
    for name in _RECORDS:
        with suppress(ImportError, AttributeError):  # each version has only some of the names
            found.append((pkgutil.resolve_name(name), name))
    return found


def from_checkpoint(checkpoint: Any, *files: Path) -> StoredModel:
    entries = {
        name: tensor if isinstance(tensor, LazyTensor) else in_memory(tensor)
        for name, tensor in tensors_in(checkpoint).items()
    }
    return StoredModel(entries, list(files))


def tensors_in(checkpoint: Any) -> dict[str, Any]:
    """Every tensor under its path. Those in the usual place for a model come first, bare."""
    if isinstance(checkpoint, list | tuple) and all(map(_is_array, checkpoint)):
        checkpoint = {f"arr_{place}": array for place, array in enumerate(checkpoint)}
    found: dict[str, Any] = {}
    is_module = isinstance(checkpoint, Instance) and checkpoint.is_module
    if isinstance(checkpoint, Mapping) and not is_module:
        for home in _USUAL_HOMES:
            if isinstance(checkpoint.get(home), Mapping):
                found = _tensors_under(checkpoint[home])
            if found:
                checkpoint = {name: value for name, value in checkpoint.items() if name != home}
                break
    others = _tensors_under(checkpoint)
    # A second model may lie at the top, under the same names.
    prefix = "checkpoint." if found.keys() & others.keys() else ""
    return found | {prefix + name: tensor for name, tensor in others.items()}


def _tensors_under(node: Any) -> dict[str, Any]:
    """It stops just past the limits on tensors and on names, for which a file is then refused."""
    found = islice(_walk(node, "", _MAX_DEPTH, set()), MAX_TENSORS + 1)
    return {name[: MAX_NAME_LENGTH + 1]: tensor for name, tensor in found}


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fi"
    return isinstance(value, Tensor | LazyTensor) or as_array(value) is not None


def _walk(node: Any, prefix: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    # A pickle can refer to one container many times over, or to itself.
    if not (depth and isinstance(node, Mapping | list | tuple)) or id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, Mapping) and "param_groups" in node:  # an optimiser
        return
    for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        if str(name).endswith(_PACKED) and isinstance(value, list | tuple):
            layer = prefix + str(name).removesuffix(_PACKED)
            yield from _walk(dict(zip(("weight", "bias"), value)), f"{layer}.", 1, set())
        elif not _is_array(value):
            yield from _walk(value, f"{prefix}{name}.", depth - 1, seen)
        elif isinstance(value, LazyTensor | Instance):
            yield f"{prefix}{name}", as_array(value) or value
        else:
            tensor = value if isinstance(value, Tensor) else torch.tensor(value.copy())
            if not (tensor.is_meta or tensor.is_complex()):
                yield f"{prefix}{name}", tensor


def _recognises(header: Header) -> bool:
    return header.has_member("data.pkl") or _PICKLED_MAGIC_NUMBER in header.start[:32]


def _read(path: Path) -> StoredModel:
    return from_checkpoint(load_archive(path) if Header(path).is_zip else load_stream(path), path)


def _load_own(path: Path) -> Loaded:
    if path.stat().st_size <= MOST_BYTES_LOADED or not Header(path).is_zip:
        return Loaded(load_own(path), {}, in_memory)
    storages = MappedStorages(path)
    return Loaded(load_own(path, storages), {}, storages.entry_of)


def _save(content: Any, _: Metadata, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(content, file)


CHECKPOINT = FileFormat(
    "PyTorch",
    (".bin", ".pt", ".pth", ".ckpt"),
    _recognises,
    _read,
    Writer(_load_own, _save, is_flat=False),
)
