"""Every set of weights in a file, a folder or a zip or tar archive, whatever their names."""

import os
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO

from torch import Tensor

from fedseal.errors import CannotCheck, first_line
from fedseal.formats.files.archives import ModestTarInfo, require_modest_expansion
from fedseal.formats.files.file_format import Header
from fedseal.formats.files.table import known_format_of, read_file, weight_suffixes
from fedseal.formats.folders import (
    INDEX,
    NOT_WEIGHTS,
    main_files,
    read_with_settings,
    shards_of,
)
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.meta_shards import is_meta_shard
from fedseal.formats.stored_model import StoredModel

MAX_FILES = 256
_MAX_NESTING = 3
_MAX_MEMBERS = 100_000
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\x00")  # gzip, bzip2 and xz
# Such a file is likely to hold weights, so that it leaves a doubt if it cannot be read.
_LIKELY_WEIGHTS = (
    INDEX,
    *(".h5", ".hdf5", ".keras", ".msgpack", ".ot", ".ggml", ".tflite", ".pb", ".mlmodel"),
    *(".distcp", ".pkl", ".data-00000-of-00001", ".7z", ".rar", ".zip", ".tar", ".gz", ".zst"),
)


class NoWeights(CannotCheck):
    """A folder holds nothing that is, or is likely to be, a model."""


def read_model(path: Path, has_base: bool = False) -> StoredModel:
    """Reads whatever lies at a path. With a base, a lone adapter's file needs its settings."""
    if path.is_dir():
        return _read_folder(path)
    if _is_packed_folder(path):
        return _read_packed_folder(path)
    needs_settings = is_meta_shard(path) or (has_base and path.stem == "adapter_model")
    if path.name.endswith(INDEX) or needs_settings:
        return _read([path], nesting=0)
    return read_file(path)


def _read_folder(folder: Path, nesting: int = 0) -> StoredModel:
    """The model that transformers would load, if there is one, with all the others beside it."""
    try:
        main = main_files(folder)
    except CannotCheck:  # it has several models of equal standing, or none under a usual name
        main = []
    found = _read(main, nesting) if main else StoredModel({})
    # An index comes before its shards, and an ONNX file before its data, to claim them.
    files = sorted(_files_in(folder, found.doubts), key=lambda f: not f.name.endswith(INDEX))
    known, damaged = set(found.files), {}
    for file in (file for file in files if file not in known and _may_hold_weights(file)):
        try:
            other = _read([file], nesting)
        except CannotCheck as error:
            damaged[file] = str(error)
            continue
        if known.issuperset(other.files):  # a manifest only names files
            continue
        known.update(other.files)
        found.doubts += other.doubts
        for one in filter(_has_weights, [other, *other.others]):
            found.others.append(replace(one, others=[], place=one.place or str(file)))
        if other.others or _has_weights(other):
            found.files += [read for read in other.files if read not in found.files]
        if len(found.others) > MAX_FILES:
            raise CannotCheck(f"{folder} holds over {MAX_FILES} models. Name one, or a subfolder.")
    found.doubts += [
        error
        for file, error in damaged.items()
        if file not in known and not file.name.startswith((".", *NOT_WEIGHTS))
    ]
    if not (main or found.others or nesting):
        kind = CannotCheck if found.doubts else NoWeights
        raise kind(" ".join([f"{folder} holds no weights file.", *found.doubts[:1]]))
    return found


def _files_in(folder: Path, doubts: list[str]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        doubts.append(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, subfolders, names in os.walk(folder, onerror=unreadable):
        subfolders[:] = sorted(name for name in subfolders if name != ".git")
        for link in (Path(parent, name) for name in subfolders):
            if link.is_symlink() and not link.resolve().is_relative_to(folder.resolve()):
                doubts.append(f"{link} is a link to another folder. Check that too.")
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def _may_hold_weights(file: Path) -> bool:
    if file.name.lower().endswith((*weight_suffixes(), *_LIKELY_WEIGHTS)):
        return True
    return known_format_of(file) is not None or _is_archive(file)


def _has_weights(model: StoredModel) -> bool:
    return any(not entry.integer or entry.shape[1:] for entry in model.entries.values())


def _read(files: list[Path], nesting: int) -> StoredModel:
    file_format = known_format_of(files[0])
    if file_format and file_format.holds_its_settings:
        return read_file(files[0])
    if shards_of(files[0]) == files and _is_packed_folder(files[0]):
        return _read_packed_folder(files[0], nesting + 1)
    return read_with_settings(files)


def _is_archive(path: Path) -> bool:
    with suppress(CannotCheck):
        header = Header(path)
        is_tar = header.start.startswith(_COMPRESSED) or header.start[257:262] == b"ustar"
        return header.is_zip or is_tar
    return False


def _is_packed_folder(path: Path) -> bool:
    """Whether this is an archive of files. PyTorch and NumPy use zip for one model too."""
    with suppress(CannotCheck):  # a damaged zip archive is refused when it is read as a model
        if _is_archive(path) and not known_format_of(path):
            header = Header(path)
            return not header.is_zip or bool(header.members)
    return False


def _read_packed_folder(path: Path, nesting: int = 0) -> StoredModel:
    """It is unpacked into a temporary folder, which lasts as long as any of its tensors."""
    if nesting > _MAX_NESTING:
        raise CannotCheck(f"{path} lies inside too many archives. Unpack it.")
    unpacked = TemporaryDirectory(prefix="fedseal-")
    try:
        _unpack(path, Path(unpacked.name))
        found = _read_folder(Path(unpacked.name), nesting)
    except Exception as error:  # a damaged archive fails in many ways
        unpacked.cleanup()
        if isinstance(error, CannotCheck):
            raise CannotCheck(str(error).replace(unpacked.name, str(path))) from None
        raise CannotCheck(f"{path} cannot be unpacked ({first_line(error)}).") from None
    for model in (found, *found.others):
        model.entries = {name: _keeping(unpacked, entry) for name, entry in model.entries.items()}
        model.files, model.place = [path], model.place.replace(unpacked.name, str(path))
        model.doubts = [doubt.replace(unpacked.name, str(path)) for doubt in model.doubts]
    return found


def _keeping(folder: TemporaryDirectory[str], entry: LazyTensor) -> LazyTensor:
    """The folder is deleted once nothing refers to it, so each of the tensor's readers does."""

    def read(_folder: TemporaryDirectory[str], own: Callable[..., Tensor], *bounds: int) -> Tensor:
        return own(*bounds)

    read_range = partial(read, folder, entry.read_range) if entry.read_range else None
    return replace(entry, read=partial(read, folder, entry.read), read_range=read_range)


def _unpack(path: Path, folder: Path) -> None:
    """Only plain files are written, and only inside the folder."""
    expanded = 0
    for count, (name, size, content) in enumerate(_members(path)):
        require_modest_expansion(path, expanded := expanded + size)
        if count >= _MAX_MEMBERS:
            raise CannotCheck(f"{path} holds over {_MAX_MEMBERS} files. Unpack its models.")
        parts = PurePosixPath(name.replace("\\", "/")).parts
        target = folder.joinpath(*(part for part in parts if part.strip("/.") and ":" not in part))
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():  # two members may have one name
            target = target.with_name(f"{count}-{target.name}")
        with content, target.open("xb") as file:
            shutil.copyfileobj(content, file)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if Header(path).is_zip:
        with zipfile.ZipFile(path) as zipped:
            for info in (info for info in zipped.infolist() if not info.is_dir()):
                yield info.filename, info.file_size, zipped.open(info)
        return
    with tarfile.open(path, "r|*", tarinfo=ModestTarInfo) as archive:
        for count, member in enumerate(archive):
            if count > 2 * _MAX_MEMBERS:
                raise CannotCheck(f"{path} holds over {_MAX_MEMBERS} files. Unpack its models.")
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, member.size, content
