"""The table of file formats. A new format is a module beside this one, and an entry here."""

from contextlib import suppress
from pathlib import Path

from fedseal.errors import CannotCheck, FedsealError
from fedseal.formats.files.checkpoint import CHECKPOINT
from fedseal.formats.files.exported_program import EXPORTED_PROGRAM
from fedseal.formats.files.file_format import FileFormat, Header
from fedseal.formats.files.gguf_file import GGUF
from fedseal.formats.files.numpy_archive import NUMPY_ARCHIVE
from fedseal.formats.files.ollama_manifest import OLLAMA_MANIFEST
from fedseal.formats.files.onnx_graph import ONNX
from fedseal.formats.files.safetensors_file import SAFETENSORS
from fedseal.formats.files.torchscript import TORCHSCRIPT
from fedseal.formats.limits import require_plausible
from fedseal.formats.stored_model import StoredModel, damaged

# The first that recognises a file reads it. TorchScript has all the members of a checkpoint.
FORMATS = [
    SAFETENSORS,
    GGUF,
    OLLAMA_MANIFEST,
    TORCHSCRIPT,
    EXPORTED_PROGRAM,
    CHECKPOINT,
    NUMPY_ARCHIVE,
    ONNX,
]

_GIT_LFS_POINTER = b"version https://git-lfs"


def weight_suffixes(only_writable: bool = False) -> tuple[str, ...]:
    formats = [one for one in FORMATS if one.writer or not only_writable]
    return tuple(suffix for one in formats for suffix in one.suffixes)


def format_of(path: Path) -> FileFormat:
    """Returns the format of a file. Any other file is refused without being read."""
    header = Header(path)
    if header.start.startswith(_GIT_LFS_POINTER):
        raise CannotCheck(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    for candidate in FORMATS:
        if candidate.recognises(header):
            return candidate
    if header.is_zip:
        raise CannotCheck(f"{path} is not a weights file but another kind of zip archive.")
    *names, last = dict.fromkeys(one.name for one in FORMATS)
    raise CannotCheck(
        f"{path} is not a weights file, or is truncated. fedseal reads {', '.join(names)} and "
        f"{last} files, and Hugging Face folders."
    )


def known_format_of(path: Path) -> FileFormat | None:
    """Returns None for whatever `format_of` refuses."""
    with suppress(CannotCheck):
        return format_of(path)
    return None


def read_file(path: Path) -> StoredModel:
    read = format_of(path).read
    try:
        model = read(path)
    except FedsealError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise damaged(path, error) from None
    require_plausible(path, model, sum(file.stat().st_size for file in model.files))
    return model
