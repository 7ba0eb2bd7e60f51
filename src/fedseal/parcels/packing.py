"""`issue_parcels`: the keeper's answer to signed requests."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from fedseal.default_device import ignores_default_device
from fedseal.errors import FedsealError, cannot_use
from fedseal.fingerprints.carried import require_no_offset
from fedseal.fingerprints.folder import IssuedModel, KeeperFolder, find_keeper
from fedseal.fingerprints.recipients import release_label
from fedseal.fingerprints.release_marking import Marker, ReleasedModel
from fedseal.fingerprints.releases import Release, open_release, require_places
from fedseal.fingerprints.writing import WritableFolder
from fedseal.formats.lazy_weights import Entries, LazyTensor, ReadRange
from fedseal.formats.writing import Contents, Destination, Part
from fedseal.parcels.blocks import Noises, parcel_marking
from fedseal.parcels.documents import (
    MAX_MODELS,
    DeliveryNote,
    RecipientKeys,
    SignedRequest,
    keys_by_name,
    load_request,
    model_tag,
)
from fedseal.parcels.kept_requests import keep_request, require_unanswered
from fedseal.parcels.members import registered_key
from fedseal.parcels.parcel import PackedTensor, ParcelWriter, is_plain_path
from fedseal.progress import stage
from fedseal.registry.registry import load_registry
from fedseal.storage import File, as_path, as_paths, atomic_file

FEWEST_VALUES = 5000
"""With fewer, the bits could not be read even from a copy as issued."""


@ignores_default_device
def issue_parcels(
    model: File,
    requests: File | Iterable[File],
    keys: File,
    out: File,
    *,
    label: str | None = None,
    recipient_keys: RecipientKeys = None,
    registry: File | None = None,
    strength: float | None = None,
    frozen: str | Iterable[str] = (),
) -> Release:
    """Answers each request with a parcel, from which its maker unpacks a copy that you never see.

    The copy is traced like one from `issue`, and its leak can be proved without your word.

    Args:
        model: A safetensors or PyTorch file, or a folder of them.
        requests: The file of one request, or several. Each is answered only once.
        keys: The keeper's folder, which is made if it is new.
        out: Each parcel becomes `out/NAME.parcel`, and is twice as large as the model.
        label: The name of the release, which `copies` lists. A model that is sent again keeps its.
        recipient_keys: The public key that you expect of each recipient, in hexadecimal.
        registry: A federation's registry, which holds the keys of its members.
        strength: The size of the offset. The default follows each model's size.
        frozen: Patterns of public tensors, which get no offset, as for `issue`.

    Returns:
        What `issue` does, with each recipient's parcel in place of its copy.

    Raises:
        FedsealError: A request is altered, was answered before, or asks for something else. With
            `recipient_keys` or `registry`, it has another key than those give. Or `issue` would
            refuse the model. No parcel is left then.
    """
    source, folder = as_path(model), as_path(out)
    keeper = find_keeper(keys) or as_path(keys)
    asked, label = _requests_in(as_paths(requests), keeper), release_label(label)
    _require_expected_keys(asked.values(), recipient_keys, registry)
    files = {name: folder / f"{name}.parcel" for name in asked}
    try:
        destination = Destination(folder, keeper, list(asked))
        require_places(source, [], keeper, folder)
        _require_free(files.values())
        room = 2 + 1 / len(asked)  # one copy without its marked tensors is written first
        contents, marker = open_release(source, keeper, destination, strength, frozen, room)
        record = WritableFolder(keeper, None)
        opens = None if source.is_dir() else source.relative_to(contents.home).as_posix()
        packer = _Packer(contents, marker, record, label, opens)
        for request in asked.values():
            packer.require_as_asked(request)
        # Its lock keeps another process from answering the same request meanwhile.
        with destination.staging() as staging:
            packed = packer.pack(list(asked.values()), staging)
            _require_free(files.values())
            with record.locked():
                for parcel in packed:
                    name = parcel.request.terms.recipient
                    keep_request(record, parcel.request)
                    record.add_delivery(
                        parcel.models,
                        name,
                        label=packer.label,
                        files={parcel.file.name: parcel.sha256},
                        request=parcel.request.digest.hex(),
                    )
                    parcel.file.rename(files[name])
    except OSError as error:
        raise cannot_use(error, folder) from None
    strengths = {
        part.label: released.marking.strength
        for released in marker.released
        for part in released.variants.parts
    }
    unmarked = tuple(part.label for part in contents.parts if part.label not in strengths)
    left_out = dict(sorted(contents.left_out.items()))
    signers = {name: request.terms.public_key.hex() for name, request in asked.items()}
    return Release(files, left_out, unmarked, keeper, packer.label, strengths, signers)


@dataclass(frozen=True)
class _Packed:
    request: SignedRequest
    models: list[IssuedModel]
    file: Path
    sha256: str


class _Packer:
    """Writes the parcels of one release."""

    def __init__(
        self,
        contents: Contents,
        marker: Marker,
        record: WritableFolder,
        label: str | None,
        opens: str | None,
    ) -> None:
        self._contents, self._marker, self._record, self._opens = contents, marker, record, opens
        hashes = tuple(released.hashed.sha256 for released in marker.released)
        self.label = label or record.labels.get(hashes)
        self._tags = tuple(map(model_tag, hashes))
        self._sizes = [r.hashed.weights.only(r.marking.scales).size for r in marker.released]
        if max(self._sizes) < FEWEST_VALUES:
            raise FedsealError(
                f"Only {max(self._sizes):,} of these weights can carry a fingerprint, and a leak "
                f"is proved from {FEWEST_VALUES:,} or more. Issue an ordinary copy, with --to."
            )
        if odd := [file for file in contents.files if not is_plain_path(file.as_posix())]:
            raise FedsealError(
                f"Rename {odd[0]}. No name in a parcel may start with a dot or a drive's letter, "
                "or hold a backslash or a control character."
            )
        if len(hashes) > MAX_MODELS:
            raise FedsealError(f"A parcel holds up to {MAX_MODELS} models. Issue fewer at a time.")

    def require_as_asked(self, request: SignedRequest) -> None:
        if breach := request.terms.breach(self._record.public_key, self.label, self._tags):
            raise FedsealError(
                f"The request of '{request.terms.recipient}' names {breach}. Give the model, the "
                "keys and the --label that went into `fedseal offer`, or ask for a new request."
            )

    def pack(self, requests: Sequence[SignedRequest], staging: Path) -> list[_Packed]:
        with self._record.locked():
            for request in requests:
                require_unanswered(self._record, request)
        outline, zeros = staging / ".outline", self._zeros()
        self._marker.require_no_unmarked_repeat(zeros)
        self._contents.write(outline, zeros)
        with stage("Packing parcels (million weights)", len(requests) * sum(self._sizes)):
            packed = [self._pack(request, outline, staging) for request in requests]
        shutil.rmtree(outline)
        return packed

    def _zeros(self) -> dict[Part, Entries]:
        """What takes the place of each marked tensor in the copy's files."""
        return {
            part: {
                name: LazyTensor.blank(entry.shape, entry.dtype)
                for name, entry in part.tensors.items()
                if name in released.marking.scales or name in released.marking.ties
            }
            for released in self._marker.released
            for part in released.variants.parts
        }

    def _pack(self, request: SignedRequest, outline: Path, staging: Path) -> _Packed:
        name, record = request.terms.recipient, self._record
        models = [self._put_on_record(released, name) for released in self._marker.released]

        def note(sha256: bytes) -> DeliveryNote:
            return DeliveryNote(
                request=request.digest,
                keeper=record.public_key,
                release=self.label,
                models=self._tags,
                sha256=sha256,
            ).signed(record.secret)

        with atomic_file(path := staging / f"{name}.parcel") as file:
            writer = ParcelWriter(file, request)
            for own in self._contents.files:
                writer.add_file(own.as_posix(), outline / own)
            for released, model in zip(self._marker.released, models):
                noises = Noises(model.marking, record.secret_of(name), request.digest)
                for tensor, packed in _packed_tensors(released).items():
                    read = released.hashed.weights.ranges(tensor)
                    writer.add_tensor(packed, partial(_versions, noises, tensor, read))
            return _Packed(request, models, path, writer.close(self._opens, note))

    def _put_on_record(self, released: ReleasedModel, recipient: str) -> IssuedModel:
        hashed, record = released.hashed, self._record
        with record.locked():
            record.known.require_distinct(recipient)
            require_no_offset(record, hashed.weights, hashed.sha256)
            own = (d for d in record.deliveries if d.recipient == recipient and d.request)
            number = 1 + sum(hashed.sha256 in delivery.models for delivery in own)
            marking = parcel_marking(released.marking, number)
            model = record.store(hashed.weights, hashed.digests, marking)
            record.add_copy(model, recipient)
        return model


def _packed_tensors(released: ReleasedModel) -> dict[str, PackedTensor]:
    """A tensor is packed once, however many files and names it stands under."""
    marking = released.marking
    places: dict[str, list[tuple[str, str, str]]] = {name: [] for name in marking.scales}
    for part in released.variants.parts:
        for name in part.tensors:
            if (first := marking.ties.get(name, name)) in places:
                places[first].append((part.file, part.place, name))
    entries = released.hashed.weights.entries
    return {
        name: PackedTensor.model_validate(
            {
                "shape": entries[name].shape,
                "dtype": str(entries[name].dtype).removeprefix("torch."),
                "places": own,
            }
        )
        for name, own in places.items()
    }


def _versions(
    noises: Noises, tensor: str, read: ReadRange, start: int, stop: int
) -> tuple[Tensor, Tensor]:
    return noises.versions(tensor, start, read(start, stop))


def _requests_in(files: list[Path], keeper: Path) -> dict[str, SignedRequest]:
    """Whatever can be refused without reading the model is refused here."""
    if not files:
        raise FedsealError("Give at least one request.")
    record = KeeperFolder(keeper) if find_keeper(keeper) else None
    requests: dict[str, SignedRequest] = {}
    for file in files:
        request = load_request(file)
        if request.terms.recipient in requests:
            raise FedsealError(f"'{request.terms.recipient}' has two requests. Give one of them.")
        if request.terms.keeper not in (None, record and record.public_key):
            raise FedsealError(f"The request {file} names another keeper than that of {keeper}.")
        if record:
            require_unanswered(record, request)
        requests[request.terms.recipient] = request
    return requests


def _require_expected_keys(
    requests: Iterable[SignedRequest], given: RecipientKeys, registry: File | None
) -> None:
    keys, members = keys_by_name(given), None if registry is None else load_registry(registry)
    for terms in (request.terms for request in requests) if keys or members else ():
        expected = keys.get(terms.recipient) or {
            members and registered_key(members, terms.recipient)
        }
        if terms.public_key not in expected:
            raise FedsealError(
                f"The request of '{terms.recipient}' is signed with the key "
                f"{terms.public_key.hex()}, which is not one that you gave for that name."
            )


def _require_free(files: Iterable[Path]) -> None:
    for file in files:
        if file.exists() or file.is_symlink():
            raise FedsealError(
                f"{file} exists, and a parcel cannot be made a second time. Move it away, or "
                "choose another output folder."
            )
