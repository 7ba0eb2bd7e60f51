"""`unpack`: a recipient opens its parcel."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedseal.default_device import ignores_default_device
from fedseal.disk import require_room
from fedseal.errors import FedsealError, cannot_use
from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.writing import ModelFile, Part, allowed
from fedseal.parcels.documents import DeliveryNote
from fedseal.parcels.parcel import Index, OpenParcel, Parcel, Spoiled
from fedseal.parcels.secret_file import Secret, holding
from fedseal.progress import stage
from fedseal.storage import File, as_path


@dataclass(frozen=True)
class Unpacked:
    """What `unpack` wrote."""

    copy: Path
    """The file or folder that opens the copy."""
    keeper: str
    """The public key that signed the parcel, in hexadecimal."""
    release: str | None
    """The release's label, if it has one."""


@ignores_default_device
def unpack(parcel: File, secret: File, out: File) -> Unpacked:
    """Writes your copy of a model from a parcel, in the model's own form.

    Keep the copy and the secret from the keeper too. Either would let it stage a leak.

    Args:
        parcel: The keeper's answer to your request.
        secret: That request's secret. It records the parcel, and then tries no other.
        out: The folder for the copy's files. No file in it is replaced.

    Returns:
        Where the copy is, and who sent it.

    Raises:
        FedsealError: The parcel is damaged, answers another request, is not what was asked for, or
            does not open. No part of a copy is left then.
    """
    source, secret_file, folder = as_path(parcel), as_path(secret), as_path(out)
    if source.exists() and not source.is_file():
        raise FedsealError(f"{source} is not a parcel: it is a folder, a pipe or a device.")
    try:
        with holding(secret_file) as own, source.open("rb") as file:
            sealed = Parcel.read(source, file)
            _require_answers(sealed.note, own, source, secret_file)
            _require_free(sealed.index, folder)
            require_room([(folder, sealed.index.copy_bytes)])
            sealed.require_intact()
            # From here on the outcome can depend on the bits, so no other parcel may be tried.
            if own.note is None:
                own.model_copy(update={"note": sealed.note}).save(secret_file)
            with _staging(folder, own) as staging:
                _write_copy(OpenParcel(sealed, own.choice), sealed.index, staging)
                for name in _top_names(sealed.index):
                    (staging / "files" / name).rename(folder / name)
    except Spoiled:
        raise FedsealError(
            f"The parcel {source} does not open, although it is as the keeper signed it. Make a "
            "new request, because this one can never be used again."
        ) from None
    except OSError as error:
        raise cannot_use(error, folder) from None
    note = sealed.note
    return Unpacked(folder / (sealed.index.opens or ""), note.keeper.hex(), note.release)


def _require_answers(note: DeliveryNote, own: Secret, parcel: Path, secret: Path) -> None:
    if note.request != own.request.digest:
        raise FedsealError(f"The parcel {parcel} answers another request than that of {secret}.")
    if breach := own.request.terms.breach(note.keeper, note.release, note.models):
        raise FedsealError(f"The parcel {parcel} is refused: your request names {breach}.")
    if own.note not in (None, note):
        raise FedsealError(
            f"Another parcel has been tried with {secret}. An honest keeper sends only one, and "
            "could learn your bits from which ones open. Make a new request."
        )


def _top_names(index: Index) -> list[str]:
    return list(dict.fromkeys(file.path.partition("/")[0] for file in index.files))


def _require_free(index: Index, folder: Path) -> None:
    paths = [folder / name for name in _top_names(index)]
    taken = [path for path in paths if path.exists() or path.is_symlink()]
    if index.opens is None and folder.is_dir():
        taken += [path for path in sorted(folder.iterdir()) if allowed.could_be_loaded(path.name)]
    if taken:
        raise FedsealError(
            f"{taken[0]} would be replaced by the copy or loaded with it. Move it away, or choose "
            "another output folder."
        )


@contextmanager
def _staging(folder: Path, own: Secret) -> Iterator[Path]:
    """Its name is the same for each try, so that the next clears what a kill left."""
    staging, is_new = folder / f".partial-{own.request.digest.hex()[:8]}", not folder.exists()
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(0o700, parents=True)
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it holds the copy
                folder.rmdir()


def _write_copy(parcel: OpenParcel, index: Index, staging: Path) -> None:
    """Extracts the files, and writes those of the models anew with their marked tensors."""
    files = staging / "files"
    parcel.extract_files(files)
    tensors = parcel.tensors()
    places: dict[str, dict[tuple[str, str], LazyTensor]] = defaultdict(dict)
    for packed, tensor in zip(index.tensors, tensors):
        for file, place, name in packed.places:
            places[file][place, name] = tensor
    declared = {files / file.path for file in index.files}
    with stage("Unpacking (million weights)", sum(tensor.size for tensor in tensors)):
        for number, (file, own) in enumerate(places.items()):
            model = ModelFile(files / file, files)
            if not declared.issuperset(model.shards):
                raise Spoiled
            (written := staging / str(number)).mkdir()
            model.write(written, _changes(model, own))
            for shard in model.shards:
                (written / shard.name).replace(shard)
    parcel.require_whole()


def _changes(model: ModelFile, tensors: dict[tuple[str, str], LazyTensor]) -> dict[Part, Entries]:
    parts = {part.place: part for part in model.parts}
    changed: dict[Part, Entries] = defaultdict(dict)
    for (place, name), tensor in tensors.items():
        stored = parts[place].tensors.get(name) if place in parts else None
        if stored is None or stored.shape != tensor.shape:
            raise Spoiled
        changed[parts[place]][name] = tensor
    return changed
