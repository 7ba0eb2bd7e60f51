"""PyTorch checkpoints: loading one without running code, and finding the tensors in it."""

import pickle
import pkgutil
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.files.file_format import FileFormat, Header, Loaded, Metadata, Writer
from fedseal.formats.files.mapped_storages import MappedStorages
from fedseal.formats.lazy_weights import in_memory
from fedseal.formats.stored_model import StoredModel, damaged

_PICKLED_MAGIC_NUMBER = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # opens files from before torch 1.6
_USUAL_HOMES = ("state_dict", "model_state_dict", "model", "net", "network", "module", "weights")
_MAX_DEPTH = 32
MOST_BYTES_LOADED = 16 << 20
_PACKED = "._packed_params._packed_params"  # torch's quantised Linear

# What checkpoints keep beside the weights: options, scores, paths and dates.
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


class Ignored:
    """Stands in for an object in a pickle, and does nothing with what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.state = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _load(path: Path, *, keep_records: bool = False, storages: Any = None) -> Any:
    """`keep_records` is for the user's own file: NumPy's classes are unsafe with a stranger's."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            mapped = file.peek(2).startswith(b"PK") and (bool(storages) or not keep_records)
            allowed = _real_records() if keep_records else [(Ignored, name) for name in _RECORDS]
            with torch.serialization.safe_globals(allowed):
                return torch.load(
                    path if mapped else file, storages or "cpu", weights_only=True, mmap=mapped
                )
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]{1,100})", str(error))
        raise CannotCheck(
            f"{path} is not a weights file, or holds Python objects that only running its code "
            f"could load{f' ({named[1]})' if named else ''}. Save the model's state_dict(), best "
            "as safetensors."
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
    entries = {name: in_memory(tensor) for name, tensor in tensors_in(checkpoint).items()}
    return StoredModel(entries, list(files))


def tensors_in(checkpoint: Any) -> dict[str, Tensor]:
    """Every tensor under its path. Those in the usual place for a model come first, bare."""
    if isinstance(checkpoint, list | tuple) and all(map(_is_array, checkpoint)):
        checkpoint = {f"arr_{place}": array for place, array in enumerate(checkpoint)}
    found: dict[str, Tensor] = {}
    if isinstance(checkpoint, Mapping):
        for home in _USUAL_HOMES:
            if isinstance(checkpoint.get(home), Mapping):
                found = dict(_walk(checkpoint[home], "", _MAX_DEPTH, set()))
            if found:
                checkpoint = {name: value for name, value in checkpoint.items() if name != home}
                break
    others = dict(_walk(checkpoint, "", _MAX_DEPTH, set()))
    # A second model may lie at the top, under the same names.
    prefix = "checkpoint." if found.keys() & others.keys() else ""
    return found | {prefix + name: tensor for name, tensor in others.items()}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "fi")


def _walk(node: Any, prefix: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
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
        else:
            tensor = value if isinstance(value, Tensor) else torch.tensor(value.copy())
            if not (tensor.is_meta or tensor.is_complex()):
                yield f"{prefix}{name}", tensor


def _recognises(header: Header) -> bool:
    return header.has_member("data.pkl") or _PICKLED_MAGIC_NUMBER in header.start[:32]


def _read(path: Path) -> StoredModel:
    return from_checkpoint(_load(path), path)


def load_own(path: Path, storages: MappedStorages | None = None) -> Any:
    return _load(path, keep_records=True, storages=storages)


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
