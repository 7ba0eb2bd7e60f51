"""`issue`: a fingerprinted copy of a model's file or folder for each recipient."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from fedseal.default_device import ignores_default_device
from fedseal.disk import require_room
from fedseal.errors import FedsealError, cannot_use, nearest
from fedseal.fingerprints.cost import Cost
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.ledger import last_members
from fedseal.fingerprints.names_file import read_names
from fedseal.fingerprints.recipients import recipient_name, release_label
from fedseal.fingerprints.release_marking import Marker
from fedseal.fingerprints.students.trial import Measuring
from fedseal.fingerprints.writing import WritableFolder
from fedseal.formats.folders import CONFIG
from fedseal.formats.writing import Contents, Destination, ModelFile, Part, contents_of
from fedseal.formats.writing.variants import (
    quantised_in,
)
from fedseal.progress import stage
from fedseal.storage import File, as_list, as_path


@dataclass(frozen=True)
class Release:
    """What `issue` or `issue_parcels` wrote."""

    copies: Mapping[str, Path]
    """For each recipient, the file or folder that opens its copy, or its parcel."""
    left_out: Mapping[str, str]
    """The reason for each file, folder and checkpoint entry that the copies lack."""
    unmarked: tuple[str, ...]
    """The parts that are in the copies without a fingerprint: frozen, constant or too small."""
    keys: Path
    """The keeper's folder, which tracing needs."""
    label: str | None
    """The name under which the release is on record."""
    strengths: Mapping[str, float | None]
    """The strength of each part that has a fingerprint. None if fedseal 0.2 first marked it."""
    public_keys: Mapping[str, str] = field(default_factory=dict)
    """For each recipient of a parcel, the key that signed its request, in hexadecimal."""
    costs: Mapping[str, Cost] = field(default_factory=dict)
    """For each recipient whose copy was measured on examples, what it costs."""


@ignores_default_device
def issue(
    model: File,
    to: str | Iterable[str],
    keys: File,
    out: File,
    *,
    label: str | None = None,
    to_file: File | None = None,
    to_last: bool = False,
    strength: float | None = None,
    frozen: str | Iterable[str] = (),
    architecture: str | Path | nn.Module | None = None,
    examples: Any = None,
    loss: float | None = None,
) -> Release:
    """Gives each recipient a copy of a model, in the model's own form and with a fingerprint.

    Each model in a pipeline or a checkpoint gets a fingerprint of its own. Of a folder's other
    files, only those that libraries are known to load are copied.

    Args:
        model: A safetensors or PyTorch file, or a folder of them.
        to: The name of a recipient, or several names. It may be `()` with `to_file` or `to_last`.
        keys: The keeper's folder, which is made if it is new.
        out: Each copy goes into `out/NAME`, and replaces the copy that was issued there before.
        label: The name of the release, which `copies` lists. A model that is sent again keeps its.
        to_file: A file of further recipients: one name a line, or a table that has a column
            headed `recipient` or `name`.
        to_last: Adds everybody who was sent the keeper's newest release.
        strength: The size of the offset. The default follows each model's size.
        frozen: Patterns of public tensors, which get no offset. A pattern matches a tensor's
            name, or that name after the path of its file and a slash, as `vae/*` does.
        architecture: That of a classifier, as `model` is for `trace`. With `examples`, each copy is
            measured, and gets an offset that students inherit if they are distilled from it.
        examples: 500 or more natural inputs that the model was not trained on, without labels: a
            batch, or the path of a file. Up to 10,000 are used.
        loss: The most points of accuracy that a copy may be expected to lose. With `examples` the
            default is 0.4.

    Returns:
        Where the copies are, what they lack, the strength, and what they cost.

    Raises:
        FedsealError: If a copy would be incomplete or untraceable, would hold a secret, or would
            replace a file of the user's, or if the disk has no room. No recipient's folder is
            changed then.
    """
    source, folder = as_path(model), as_path(out)
    keeper = find_keeper(keys) or as_path(keys)
    names, label = _recipients(to, to_file, to_last, keeper), release_label(label)
    if architecture is None and examples is not None and (source / CONFIG).is_file():
        architecture = source
    measuring = Measuring.of(architecture, examples, loss)
    try:
        destination = Destination(folder, keeper, names)
        require_places(source, names, keeper, folder)
        contents, marker = open_release(source, keeper, destination, strength, frozen)
        record = WritableFolder(keeper, None)

        def add_deliveries(hashes: Mapping[str, Mapping[str, str]]) -> None:
            with record.locked():
                for name, files in hashes.items():
                    record.add_delivery(marker.models[name], name, label=label, files=files)

        with destination.staging() as staging:
            known_hashes: dict[Path, str] = {}
            with stage("Writing copies (million weights)", len(names) * contents.size):
                for name in names:
                    changed = marker.changes_for(name, measuring)
                    known_hashes |= contents.write(staging / name, changed)
            destination.deliver(staging, contents.files, add_deliveries, known_hashes)
    except OSError as error:
        raise cannot_use(error, folder) from None
    return Release(
        {name: folder / name / source.relative_to(contents.home) for name in names},
        dict(sorted(contents.left_out.items())),
        tuple(part.label for part in contents.parts if not changed.get(part)),
        keeper,
        record.deliveries[-1].label,
        {part.label: used for part, used in marker.strengths.items() if changed.get(part)},
        costs={n: m.costs[n] for n in names for m in marker.models[n] if n in m.costs},
    )


def open_release(
    source: Path,
    keeper: Path,
    destination: Destination,
    strength: float | None,
    frozen: str | Iterable[str],
    room: float = 1,
) -> tuple[Contents, Marker]:
    """Reads and hashes a release, if the disk has `room` times its size for each recipient."""
    patterns = as_list(frozen)
    contents = contents_of(source, lambda f: _why_unfit(f, patterns), destination.holds_copies)
    _require_matches(contents.parts, patterns)
    copies = destination.out, destination.bytes_needed(int(room * contents.nbytes))
    # Only hashing tells whether a keeper that has models has this one.
    require_room([copies, (keeper, 0 if any(keeper.glob("models/*")) else contents.nbytes)])
    public = {part: _frozen_in(part, patterns) for part in contents.parts}
    marker = Marker(contents, keeper, strength, public)
    require_room([copies, (keeper, sum(model.bytes_to_store for model in marker.released))])
    return contents, marker


def _recipients(
    to: str | Iterable[str], to_file: File | None, to_last: bool, keeper: Path
) -> list[str]:
    names = [to] if isinstance(to, str | int) else list(to)
    if to_file is not None:
        names += read_names(as_path(to_file))
    if to_last:
        members = last_members(KeeperFolder(keeper).deliveries) if find_keeper(keeper) else []
        if not members:
            raise FedsealError(f"{keeper} holds no earlier release, so name the recipients.")
        names += members
    if not names:
        raise FedsealError("Name at least one recipient, with --to, --to-file or --to-last.")
    return list(dict.fromkeys(map(recipient_name, names)))


def _spellings(part: Part, name: str) -> tuple[str, ...]:
    in_file = f"{part.place}.{name}" if part.place else name
    return name, in_file, f"{part.file}/{in_file}"


def _frozen_in(part: Part, patterns: list[str]) -> set[str]:
    return {
        name
        for name in part.tensors
        if any(fnmatchcase(spelling, p) for spelling in _spellings(part, name) for p in patterns)
    }


def _require_matches(parts: list[Part], patterns: list[str]) -> None:
    for pattern in patterns:
        if not any(_frozen_in(part, [pattern]) for part in parts):
            names = [name for part in parts for name in part.tensors]
            raise FedsealError(f"No tensor matches '{pattern}'. {nearest(pattern, names)}")


def _why_unfit(file: ModelFile, patterns: list[str]) -> str | None:
    """Quantised weights take no offset, so a recipient could leak them in place of the others."""
    for part in file.parts:
        if quantised := quantised_in(part) - _frozen_in(part, patterns):
            return (
                f"{file.path} does not store {min(quantised)} as plain floats. Issue a model "
                "before it is quantised."
            )
    return None


def require_places(model: Path, names: list[str], keys: Path, folder: Path) -> None:
    if not model.exists():
        raise FedsealError(f"Cannot read the model {model}: No such file or directory.")
    if keys.resolve().is_relative_to(model.resolve()):
        raise FedsealError(f"{keys} is inside the model's folder. Keep the keys somewhere else.")
    if folder.resolve() == model.resolve():
        raise FedsealError(f"{folder} holds the model itself. Write the copies to another folder.")
    for name in names:
        own = (folder / name).resolve()
        places = keys.resolve(), model.resolve(), model.parent.resolve() / model.name
        if any(place.is_relative_to(own) for place in places):
            raise FedsealError(f"{own} goes to '{name}', and would hold the keys or the model.")
