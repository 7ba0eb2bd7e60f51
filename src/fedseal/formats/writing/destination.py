"""The folder that copies go to. A copy replaces the last one whole, and no file of the user's."""

import hashlib
import re
import shutil
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from fedseal.errors import FedsealError
from fedseal.formats.stored_model import hash_of_files
from fedseal.formats.writing import allowed
from fedseal.storage import FORMAT_VERSION, read_json, write_document
from fedseal.wording import folded_name

_WRITTEN_FILE, _FORMAT = "written.json", "fedseal-written"
_ABANDONED = re.compile(r"\.partial\w{8}")  # what a kill left in a copy's folder in fedseal 0.1

Record = Callable[[dict[str, dict[str, str]]], None]
"""Is told each recipient's files and their SHA-256, once nothing stands in their way."""


class Destination:
    """Gives each recipient a subfolder of `out`.

    The keeper's folder holds the hash of each file that a recipient was given. That is how a file
    of an earlier copy is told from one that the user made or changed.
    """

    def __init__(self, out: Path, keeper: Path, names: Sequence[str]) -> None:
        self.out, self._keeper, self._names = out, keeper, names
        for name in names:
            require_plain_name(name)
        present = [entry.name for entry in out.iterdir()] if out.is_dir() else []
        spellings = defaultdict(set)
        for name in [*names, *(unicodedata.normalize("NFC", name) for name in present)]:
            spellings[folded_name(name)].add(name)
        for name in names:
            if alike := spellings[folded_name(name)] - {name}:
                raise FedsealError(
                    f"'{name}' and '{min(alike)}' differ only in case, spacing or the form of a "
                    f"character, so on some systems they would share a folder in {out}. If they "
                    "are two recipients, give each an output folder of its own."
                )
            if (out / name).is_symlink() or (out / name).is_file():
                raise FedsealError(f"{out / name} is a file or a link. Move it away.")

    def holds_copies(self, folder: Path) -> bool:
        """Whether copies go to this folder now, or this keeper's went there before."""
        places = {str(self.out.resolve()), *_read(self._keeper)["folders"]}
        return str(folder.resolve()) in places

    @property
    def _staging(self) -> Path:
        own = hashlib.sha256(bytes(self._keeper.resolve())).hexdigest()[:8]
        return self.out / f".partial-{own}"

    def bytes_needed(self, copy_bytes: int) -> int:
        """Earlier copies stay until all new ones are written. What a kill left is cleared first."""
        left = sum(file.stat().st_size for file in self._staging.rglob("*") if file.is_file())
        return max(len(self._names) * copy_bytes - left, 0)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder to write each copy in, under its recipient's name, before any is delivered.

        Its name is the same for each use of one keeper, so that the next clears what a kill left.
        """
        folder = self._staging
        with FileLock(self._keeper / ".written.lock"):
            try:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(0o700, parents=True)
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def deliver(
        self, staging: Path, files: Sequence[Path], record: Record, known: Mapping[Path, str]
    ) -> None:
        """Moves every recipient's files into place in the order given, or moves none.

        `known` has the SHA-256 of some staged files. The others are read for theirs.
        """
        written, outdated, hashes = _read(self._keeper), {}, {}
        for name in self._names:
            staged = {file.as_posix(): staging / name / file for file in files}
            hashes[name] = {n: known.get(f) or hash_of_files([f]) for n, f in staged.items()}
            own = {f"{sha256} {path}" for path, sha256 in hashes[name].items()}
            own |= set(written["files"].get(name, ()))
            outdated[name] = _outdated(self.out / name, files, own)
            written["files"][name] = sorted(own)
        written["folders"] = sorted({*written["folders"], str(self.out.resolve())})
        write_document(self._keeper / _WRITTEN_FILE, written, secret=True)
        record(hashes)
        for name in self._names:
            _replace(self.out / name, outdated[name], staging / name, files)


def require_plain_name(name: str) -> None:
    if name.startswith(".") or "/" in name or "\\" in name or Path(name).name != name:
        raise FedsealError(f"'{name}' cannot name a folder. Use no slash and no leading dot.")


def written_files(keeper: Path) -> dict[str, list[tuple[str, str]]]:
    """For each recipient, the path and the SHA-256 of every file that it was ever given."""
    files = defaultdict(list)
    for recipient, lines in _read(keeper)["files"].items():
        for line in lines:
            sha256, _, path = line.partition(" ")
            files[recipient].append((path, sha256))
    return files


def _read(keeper: Path) -> dict:
    path = keeper / _WRITTEN_FILE
    if not path.exists():
        return {"format": _FORMAT, "version": FORMAT_VERSION, "folders": [], "files": {}}
    written = read_json(path, "list of written files", format=_FORMAT)
    if not {"folders", "files"} <= written.keys():
        raise FedsealError(f"{path} is damaged. Restore it from a copy, or delete it.")
    return written


def _hash_and_name(folder: Path, file: Path) -> str:
    return f"{hash_of_files([folder / file])} {file.as_posix()}"


def _outdated(folder: Path, new: Sequence[Path], own: set[str]) -> list[Path]:
    """The files of earlier copies. It refuses any other that is in the way or could be loaded."""
    taken = {folded_name(str(path)) for file in new for path in (file, *file.parents)}
    outdated = []
    for entry in sorted(folder.rglob("*")):
        inside = entry.relative_to(folder)
        if entry.is_dir() and not entry.is_symlink() and inside not in new:
            continue
        is_file = entry.is_file() and not entry.is_symlink()
        is_abandoned = _ABANDONED.fullmatch(inside.parts[0]) and entry.name.isdigit()
        if is_file and (is_abandoned or _hash_and_name(folder, inside) in own):
            outdated.append(entry)
        elif folded_name(str(inside)) in taken or allowed.could_be_loaded(entry.name):
            raise FedsealError(
                f"{entry} would be replaced by the new copy or loaded with it, and this keeper has "
                "no record of writing it. Move it away, or choose another output folder."
            )
    return outdated


def _replace(folder: Path, outdated: list[Path], staged: Path, files: Sequence[Path]) -> None:
    """The old files all go before a new one comes, so that a kill never leaves a mixture."""
    if not folder.exists():
        staged.rename(folder)
        return
    for file in sorted(outdated, key=lambda file: not allowed.may_be_weights(file.name)):
        file.unlink()
    emptied = {parent for file in outdated for parent in file.parents if folder in parent.parents}
    for subfolder in sorted(emptied, reverse=True):
        with suppress(OSError):  # it holds a file of the user's
            subfolder.rmdir()
    for subfolder in sorted({parent for file in files for parent in file.parents}):
        (folder / subfolder).mkdir((staged / subfolder).stat().st_mode & 0o777, exist_ok=True)
    for file in files:
        (staged / file).rename(folder / file)
