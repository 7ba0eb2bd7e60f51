"""Readers of .npz, IDX and CIFAR files."""

import gzip
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fedseal.data.arrays import Arrays
from fedseal.errors import FedsealError, first_line

_NPZ_NAMES = ("x_train", "y_train", "x_test", "y_test")
_DAMAGE = (OSError, ValueError, EOFError, KeyError, IndexError, zlib.error, zipfile.BadZipFile)


def read_npz(path: Path) -> Arrays:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            stored = {name.lower(): name for name in archive.files}
            if missing := [name for name in _NPZ_NAMES if name not in stored]:
                raise FedsealError(
                    f"{path} lacks {', '.join(missing)}; it holds {', '.join(archive.files)}. "
                    f"Save it with the names {', '.join(_NPZ_NAMES)}."
                )
            x_train, y_train, x_test, y_test = (archive[stored[name]] for name in _NPZ_NAMES)
    except _DAMAGE as error:
        raise FedsealError(f"{path} is not a readable .npz file ({first_line(error)}).") from None
    return x_train, y_train, x_test, y_test


def read_idx_folder(folder: Path) -> Arrays | None:
    found = {
        (match[1] == "train", match[2]): path
        for path in sorted(folder.iterdir())
        if (match := re.match(r"(?:\w[\w-]*-)?(train|t10k|test)-(images|labels)[-.]idx", path.name))
        and path.is_file()
    }
    if not found:
        return None
    if len(found) < 4:
        raise FedsealError(
            f"{folder} holds {len(found)} of the four IDX files. It needs train-images, "
            "train-labels, t10k-images and t10k-labels."
        )
    x_train, y_train, x_test, y_test = (
        _read_idx(found[train, what]) for train in (True, False) for what in ("images", "labels")
    )
    return x_train, y_train, x_test, y_test


def _read_idx(path: Path) -> np.ndarray:
    types = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, types[content[2]], offset=4 + 4 * len(shape)).reshape(shape)
    except _DAMAGE as error:
        raise FedsealError(f"{path} is truncated or not IDX ({first_line(error)}).") from None


def read_cifar_folder(folder: Path) -> Arrays | None:
    """CIFAR-10 or CIFAR-100, in the Python or the binary version."""
    files = [path for path in sorted(folder.iterdir()) if path.suffix in ("", ".bin")]
    train, test = (
        [_read_cifar(path) for path in files if re.fullmatch(name, path.stem) and path.is_file()]
        for name in (r"data_batch_\d|train", "test_batch|test")
    )
    if not (train and test):
        return None
    x_train, y_train, x_test, y_test = (
        np.concatenate([batch[column] for batch in part])
        for part in (train, test)
        for column in (0, 1)
    )
    return x_train, y_train, x_test, y_test


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's Python version is pickled; this builds arrays from it and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return getattr(np, name, None) or np.empty(0).__reduce__()[0]
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise ValueError(f"it asks for {module}.{name}")


def _read_cifar(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        if path.suffix == ".bin":
            label_bytes = 1 if "batch" in path.name else 2
            rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3072)
            return rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1]
        with path.open("rb") as file:
            batch = _ArraysOnly(file, encoding="latin1").load()
        labels = batch["labels" if "labels" in batch else "fine_labels"]
        return batch["data"].reshape(-1, 3, 32, 32), np.array(labels)
    except (*_DAMAGE, pickle.UnpicklingError) as error:
        raise FedsealError(f"{path} is not a CIFAR batch ({first_line(error)}).") from None
