"""Readers of .npz, IDX and CIFAR files."""

import gzip
import math
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fedseal.errors import FedsealError, first_line
from fedseal.simulation.data.arrays import Arrays, check_shapes
from fedseal.wording import some_of

_NPZ_NAMES = ("x_train", "y_train", "x_test", "y_test")
_IDX_NAME = re.compile(r"(\w[\w-]*-)?(train|t10k|test)-(images|labels)[-.]idx")
_MAX_CIFAR_BYTES = 2 << 30
_DAMAGE = (
    *(OSError, ValueError, TypeError, EOFError, LookupError, MemoryError, OverflowError),
    *(zlib.error, zipfile.BadZipFile, pickle.UnpicklingError, TokenError, SyntaxError),
    RuntimeError,  # a zip file with a password, or with an unknown compression
)


def read_npz(path: Path) -> Arrays:
    """The names and the shapes are checked first, so that a large wrong file is refused at once."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _npz_members(archive, path)
            check_shapes(*(_read_header(archive.open(member))[0] for member in members))
            x_train, y_train, x_test, y_test = (_read_npy(archive.open(m)) for m in members)
    except _DAMAGE as error:
        raise FedsealError(
            f"{path} is not a readable .npz file ({first_line(error)}). data.source is a folder, "
            f"a CSV file with data.label, or a file from numpy.savez with {', '.join(_NPZ_NAMES)}. "
            "Unpack other archives."
        ) from None
    return x_train, y_train, x_test, y_test


def _npz_members(archive: zipfile.ZipFile, path: Path) -> list[str]:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    stored = {name.lower(): member for name, member in zip(names, archive.namelist())}
    if missing := [name for name in _NPZ_NAMES if name not in stored]:
        is_npz = names != archive.namelist()
        raise FedsealError(
            f"{path} lacks {', '.join(missing)}; it holds {some_of(names) or 'nothing'}. Save it "
            f"with the names {', '.join(_NPZ_NAMES)}{'' if is_npz else ', or unpack its images'}."
        )
    return [stored[name] for name in _NPZ_NAMES]


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _read_npy(file: IO[bytes]) -> np.ndarray:
    if _read_header(file)[1].hasobject:  # as pandas gives a column of text
        return np.asarray(_ArraysOnly(file).load())
    file.seek(0)
    return npy.read_array(file)


def read_idx_folder(folder: Path) -> Arrays | None:
    matches = {
        path: match
        for path in sorted(folder.iterdir())
        if (match := _IDX_NAME.match(path.name)) and path.is_file()
    }
    if len(prefixes := sorted({f"{match[1] or ''}train-*" for match in matches.values()})) > 1:
        raise FedsealError(
            f"{folder} holds the IDX files of several data sets: {some_of(prefixes)}. "
            "Give the one that you want a folder of its own."
        )
    found = {(match[2] == "train", match[3]): path for path, match in matches.items()}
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
    is_packed = path.suffix == ".gz"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            start = file.read(4)
            if start[:2] != b"\0\0" or start[2] not in types:
                raise ValueError("its header is of another format")
            shape = np.frombuffer(file.read(4 * start[3]), ">u4").tolist()
            size = math.prod(shape) * np.dtype(types[start[2]]).itemsize
            if is_packed or path.stat().st_size == file.tell() + size:
                content = file.read(size + 1)
                if len(content) == size:
                    return np.frombuffer(content, types[start[2]]).reshape(shape)
            raise ValueError(f"its length does not fit the shape {shape}")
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
    """Reads CIFAR's Python version, and arrays of objects. It builds arrays and runs no more."""

    def find_class(self, module: str, name: str) -> Any:
        builders = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": np.empty(0).__reduce__()[0],
            "scalar": np.int64().__reduce__()[0],
        }
        if module.split(".")[0] == "numpy" and name in builders:
            return builders[name]
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise ValueError(f"it asks for {module}.{name}")


def _read_cifar(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        if path.stat().st_size > _MAX_CIFAR_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_CIFAR_BYTES >> 30} GB")
        if path.suffix == ".bin":
            label_bytes = 1 if "batch" in path.name else 2
            rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3072)
            return rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1]
        with path.open("rb") as file:
            batch = _ArraysOnly(file, encoding="latin1").load()
        labels = batch["labels" if "labels" in batch else "fine_labels"]
        return batch["data"].reshape(-1, 3, 32, 32), np.array(labels)
    except (*_DAMAGE, AttributeError) as error:
        raise FedsealError(f"{path} is not a CIFAR batch ({first_line(error)}).") from None
