"""An Ollama manifest, which names a model's GGUF files in a folder of blobs."""

import re
from dataclasses import replace
from pathlib import Path

from fedseal.errors import CannotCheck
from fedseal.formats.files.file_format import FileFormat, Header
from fedseal.formats.files.gguf_file import GGUF
from fedseal.formats.stored_model import StoredModel, read_settings

_LAYER = "application/vnd.ollama.image."
_WEIGHTS = [_LAYER + kind for kind in ("model", "adapter", "projector")]
_MAX_BLOBS = 16


def _recognises(header: Header) -> bool:
    return header.start.startswith(b"{") and f'"{_LAYER}'.encode() in header.start


def _read(path: Path) -> StoredModel:
    """The manifest holds no weights, so it is not among the files that are hashed."""
    layers = read_settings(path)["layers"]
    digests = [one["digest"] for kind in _WEIGHTS for one in layers if one["mediaType"] == kind]
    if not 0 < len(digests) <= _MAX_BLOBS:
        raise CannotCheck(f"{path} lists {len(digests)} GGUF files. Give Ollama's models folder.")
    main, *others = (GGUF.read(_blob(path, digest)) for digest in dict.fromkeys(digests))
    main.others = [replace(other, place=str(other.files[0])) for other in others]
    main.files += [file for other in others for file in other.files]
    return main


def _blob(manifest: Path, digest: str) -> Path:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise CannotCheck(f"{manifest} is damaged: a layer's digest is not a SHA-256.")
    name = digest.replace(":", "-")
    # A manifest lies at manifests/HOST/NAMESPACE/MODEL/TAG, and blobs beside manifests.
    for folder in manifest.absolute().parents[:5]:
        if (blob := folder / "blobs" / name).is_file():
            return blob
    raise CannotCheck(f"{manifest} lists blobs/{name}, which is missing from its models folder.")


OLLAMA_MANIFEST = FileFormat("GGUF", (), _recognises, _read, holds_its_settings=True)
