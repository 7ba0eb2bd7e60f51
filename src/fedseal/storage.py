"""Atomic files, and the one way in which tensors and records become bytes. Nothing is pickled."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from fedseal.errors import FedsealError, first_line, refuse_key_text

File = str | os.PathLike[str]
FORMAT_VERSION = 1
_METADATA = "fedseal"


def write_atomically(path: Path, content: bytes | str, *, secret: bool = False) -> None:
    with atomic_file(path, secret=secret) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_file(path: Path, *, secret: bool = False) -> Iterator[BinaryIO]:
    """Leaves either the old file or the whole new one, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        mode = 0o600 if secret else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                partial.unlink()
                raise
        partial.replace(path)
    except OSError as error:
        raise FedsealError(
            f"Cannot write {path}: {error.strerror}. What was stored before is intact."
        ) from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, **content}, indent=1) + "\n")


def write_document(path: Path, content: Mapping[str, Any], *, secret: bool = False) -> None:
    """JSON that will be mailed: short lines, and no spaces for a client to rewrap or replace."""
    text = json.dumps(content, indent=0, separators=(",", ":"))
    text = re.sub(r'(?m)^(?=.{73})("\w+":)', r"\1\n", text)  # a long value gets a line of its own
    write_atomically(path, text + "\n", secret=secret)


def as_path(source: str | os.PathLike[str]) -> Path:
    refuse_key_text(source)
    return Path(source)


def as_list(given: str | Iterable[str]) -> list[str]:
    """A text alone is one item, and not a list of letters."""
    return [given] if isinstance(given, str) else list(given)


def as_paths(sources: File | Iterable[File]) -> list[Path]:
    """One file, or several."""
    if isinstance(sources, str | os.PathLike):
        return [as_path(sources)]
    return [as_path(source) for source in sources]


def starts_with(path: Path, text: str) -> bool:
    """Whether a file is one of ours that may be replaced. The rest of it is not read."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text.encode())) == text.encode()


def read_bytes(path: Path, what: str, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            if limit is None:
                return file.read()
            content = file.read(limit + 1) if os.fstat(file.fileno()).st_size <= limit else None
    except OSError as error:
        raise FedsealError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if content is None or len(content) > limit:
        raise FedsealError(f"{path} is too large to be a {what}: the limit is {limit >> 20} MB.")
    return content


def read_json(
    path: Path,
    what: str,
    limit: int | None = None,
    newest: int = FORMAT_VERSION,
    format: str | None = None,
) -> dict[str, Any]:
    """`newest` is the last version of `format` that can be read."""
    try:
        content = json.loads(read_bytes(path, what, limit))
    except json.JSONDecodeError as error:
        cause = f"its JSON breaks at line {error.lineno}"
    except (ValueError, RecursionError):
        cause = "it is not JSON text"
    else:
        if isinstance(content, dict):
            if content.get("format", format) == format:  # another's versions are its own
                require_known_version(content.get("version"), f"The {what} {path}", newest)
            return content
        cause = "it holds no JSON object"
    raise FedsealError(f"{path} is damaged or is not a {what}: {cause}. Restore it from a copy.")


def require_known_version(version: object, subject: str, newest: int = FORMAT_VERSION) -> None:
    if isinstance(version, int) and version > newest:
        raise FedsealError(
            f"{subject} has format version {version}, and this fedseal reads up to "
            f"{newest}. Upgrade fedseal."
        )


def tensors_to_bytes(tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> bytes:
    return safetensors.torch.save(
        {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        },
        metadata_of(about),
    )


def metadata_of(about: Mapping[str, Any]) -> dict[str, str]:
    # One entry, because safetensors writes several in an order that varies.
    return {_METADATA: json.dumps({"version": FORMAT_VERSION, **about})}


def write_weights(
    path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any] | None = None
) -> None:
    """For the owner alone: weights are either unmarked, or evidence against whoever holds them."""
    write_atomically(path, tensors_to_bytes(tensors, about or {}), secret=True)


def tensors_from_bytes(content: bytes, subject: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A safetensors file's tensors, and what fedseal recorded beside them, if anything."""
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        about = dict(json.loads((header.get("__metadata__") or {}).get(_METADATA, "{}")))
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
        raise FedsealError(f"{subject} is truncated or damaged ({first_line(error)}).") from None
    require_known_version(about.get("version"), subject)
    return dict(sorted(tensors.items())), about


def pack(state: Any) -> bytes:
    """Nested dictionaries and lists of tensors and JSON values, as one safetensors file."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = tensor
        return {"$tensor": name}

    outline = json.dumps(state, default=set_aside)
    return tensors_to_bytes(tensors, {"outline": outline, "checksum": _checksum(outline, tensors)})


def _checksum(outline: str, tensors: Mapping[str, Tensor]) -> int:
    value = zlib.crc32(outline.encode())
    for name in sorted(tensors):
        flat = tensors[name].detach().cpu().contiguous().view(-1)
        value = zlib.crc32(flat.view(torch.uint8).numpy().data, value) if len(flat) else value
    return value


def unpack(content: bytes, subject: str) -> Any:
    tensors, about = tensors_from_bytes(content, subject)
    try:
        if "checksum" in about and about["checksum"] != _checksum(about["outline"], tensors):
            raise FedsealError(
                f"{subject} is damaged: its checksum does not match. Restore it from a copy."
            )
        return json.loads(
            about["outline"],
            object_hook=lambda node: tensors[node["$tensor"]] if "$tensor" in node else node,
        )
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        raise FedsealError(f"{subject} is damaged, or was not written by fedseal.") from None
